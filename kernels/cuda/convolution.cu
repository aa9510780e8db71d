// The causal convolution. A thread takes a vector of channels through a run of tokens.
#include "decoder.cuh"
#include "recurrent_sequence.cuh"

namespace nibble {
namespace convolving {

using namespace recurrent;

constexpr int kThreads = 128;
// Only a sequence's first run reads the past, so that run can overwrite it.
constexpr int kRunTokens = 16;
constexpr int kTokensInFlight = 4;
using Run = Piece<kRunTokens>;

// Where a convolution's state holds the value from `age` tokens ago, which is at least 1.
__device__ __forceinline__ int64_t history_at(const NibbleConvolution& c, int64_t slot, int age, int channel) {
  const int length = c.taps - 1, token = length - age;
  return c.state_channels_last ? (slot * length + token) * c.channels + channel
                               : (slot * c.channels + channel) * length + token;
}

// As fetch() and put(), for elements that lie `step` apart. They are rare, so they stay out of the loop's code.
template <int kType>
__device__ __attribute__((noinline)) Vec fetch_apart(const void* array, int64_t index, int64_t step, int count) {
  float values[kVecSize];
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) values[i] = i < count ? load_float(array, kType, index + i * step) : 0.0f;
  return narrow(values, kType);
}

template <int kType>
__device__ __attribute__((noinline)) void put_apart(void* array, int64_t index, int64_t step, Vec vec, int count) {
  float values[kVecSize];
  widen(vec, kType, values);
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) {
    if (i < count) store_float(array, kType, index + i * step, values[i]);
  }
}

// One thread's channels of one sequence. If `kPlain`, channels are last, in whole and aligned vectors.
template <int kType, bool kPlain>
struct Channels {
  const NibbleConvolution& c;
  Sequence sequence;
  int first, count;

  __device__ __forceinline__ int64_t at(int64_t stride, int token) const {
    if (kPlain || c.channels_last) return (sequence.first_row + token) * stride + first;
    return sequence.first_row * (c.packing.cumulative ? 1 : c.channels) + int64_t{first} * c.tokens + token;
  }

  __device__ __forceinline__ Vec fetch_token(const NibbleByToken& array, int token) const {
    const int64_t index = at(array.stride, token);
    if (kPlain) return fetch_aligned<kType>(array.data, index);
    return fetch_apart<kType>(array.data, index, c.channels_last ? 1 : c.tokens, count);
  }

  __device__ __forceinline__ void put_token(int token, const Vec& vec) const {
    if (kPlain) put(c.output, kType, at(c.channels, token), vec);
    if (!kPlain) put_apart<kType>(c.output, at(c.channels, token), c.channels_last ? 1 : c.tokens, vec, count);
  }

  __device__ __forceinline__ void multiply(const NibbleByToken& array, int token, float (&values)[kVecSize]) const {
    if (!array.data) return;
    float factors[kVecSize];
    widen(fetch_token(array, token), kType, factors);
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) values[i] *= factors[i];
  }

  // The convolution's x at each of the taps - 1 tokens before `end`, by age.
  __device__ __forceinline__ void read_history(int end, float (&values)[kTaps][kVecSize]) const {
    Vec vecs[kTaps] = {};
#pragma unroll
    for (int age = 1; age < kTaps; ++age) {
      if (age >= c.taps) break;
      if (age <= end) vecs[age] = fetch_token(c.input, end - age);
      if (age <= end || !c.past || sequence.source < 0) continue;
      const int64_t index = history_at(c, sequence.source, age - end, first);
      vecs[age] = c.state_channels_last ? fetch(c.past, kType, index, count)
                                        : fetch_apart<kType>(c.past, index, c.taps - 1, count);
    }
#pragma unroll
    for (int age = 1; age < kTaps; ++age) {
      widen(vecs[age], kType, values[age]);
      if (age < c.taps && age <= end) multiply(c.factor, end - age, values[age]);
    }
  }

  __device__ __forceinline__ void write_present() const {
    float values[kTaps][kVecSize];
    read_history(sequence.tokens, values);
#pragma unroll
    for (int age = 1; age < kTaps; ++age) {
      if (age >= c.taps) break;
      const int64_t index = history_at(c, sequence.target, age, first);
      if (c.state_channels_last) put(c.present, kType, index, narrow(values[age], kType), count);
      if (!c.state_channels_last) put_apart<kType>(c.present, index, c.taps - 1, narrow(values[age], kType), count);
    }
  }
};

template <int kType, bool kPlain>
__global__ void __launch_bounds__(kThreads)
    convolution_kernel(const __grid_constant__ NibbleConvolution c, int shortest) {
  const unsigned slices = ceil_div(c.channels, kThreads * kVecSize);
  const int first = (blockIdx.x % slices * kThreads + threadIdx.x) * kVecSize;
  if (c.packing.cumulative && !c.packing.is_older) follow_previous();
  const Run run = Run::at(c, blockIdx.x / slices);
  const int start = run.start, end = start + run.tokens, padding = padding_of(c);
  const Channels<kType, kPlain> own{c, run.sequence, first, vec_count(c.channels - first)};
  for (int row = 0; row <= kTaps && own.count > 0; ++row) prefetch(c.table + int64_t{row} * c.channels + first);
  follow_previous();
  if (own.count <= 0) return;
  for (int64_t row = int64_t{padding} + blockIdx.x / slices; row < c.tokens; row += Run::count(c)) {
    Channels<kType, kPlain>{c, {}, first, own.count}.put_token(row, {});
  }
  if (run.sequence.tokens < shortest || (start > 0 && start == end)) return;

  // The weights and x go by age.
  float weights[kTaps][kVecSize], biases[kVecSize], x[kTaps][kVecSize];
  const auto table = [&](int64_t row) { return fetch(c.table, NIBBLE_F32, row * c.channels + first, own.count); };
#pragma unroll
  for (int age = 0; age < kTaps; ++age) widen(table(kTaps - 1 - age), NIBBLE_F32, weights[age]);
  widen(table(kTaps), NIBBLE_F32, biases);
  own.read_history(start, x);

  for (int group = start; group < end; group += kTokensInFlight) {
    Vec inputs[kTokensInFlight];
#pragma unroll
    for (int turn = 0; turn < kTokensInFlight; ++turn)
      inputs[turn] = own.fetch_token(c.input, min(group + turn, end - 1));
#pragma unroll
    for (int turn = 0; turn < kTokensInFlight; ++turn) {
      if (group + turn >= end) break;
      widen(inputs[turn], kType, x[0]);
      own.multiply(c.factor, group + turn, x[0]);
      float sums[kVecSize];
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) {
        sums[i] = biases[i];
#pragma unroll
        for (int age = kTaps - 1; age >= 0; --age) {
          if (age < c.taps) sums[i] += weights[age][i] * x[age][i];
          if (age > 0) x[age][i] = x[age - 1][i];
        }
        if (c.silu) sums[i] *= sigmoid(sums[i]);
      }
      own.multiply(c.gate, group + turn, sums);
      own.put_token(group + turn, narrow(sums, kType));
    }
  }
  if (start == 0 && c.present && run.sequence.target >= 0) own.write_present();
}

}  // namespace convolving

cudaError_t launch_convolution(const NibbleConvolution& c, const Target& target, int shortest) {
  using namespace convolving;
  const int64_t blocks = Run::count(c) * ceil_div(c.channels, kThreads * kVecSize);
  const bool is_plain = c.channels_last && c.channels % kVecSize == 0 && is_aligned(c.input, c.type) &&
                        is_aligned(c.factor, c.type) && is_aligned(c.gate, c.type);
  return with_type(c.type, [&](auto type) {
    constexpr int kType = decltype(type)::value;
    return is_plain ? launch<convolution_kernel<kType, true>>(target, blocks, kThreads, 0, c, shortest)
                    : launch<convolution_kernel<kType, false>>(target, blocks, kThreads, 0, c, shortest);
  });
}

}  // namespace nibble

NIBBLE_ENTRY(convolution, NibbleConvolution, "convolving tokens")
