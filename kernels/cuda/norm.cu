// RMS normalization of a residual sum. A block takes a row; with projections, a few of a row's channels.
#include "decoder.cuh"
#include "norm_projection.cuh"

namespace nibble {
namespace normalizing {

constexpr int kMaxWarps = 16;
constexpr int kBlockChannels = 4;

// The sums over a block. Each has a float of shared memory for every warp.
enum Total { kOfTerm, kOfInner = kOfTerm + 2, kOfSum, kOfChannel, kTotals = kOfChannel + kBlockChannels };

__device__ __forceinline__ float& part_of(int total, unsigned warp) {
  return shared<float>((total * kMaxWarps + warp) * sizeof(float));
}

__device__ __forceinline__ float part_or_zero(int total, unsigned warp) {
  return warp < blockDim.x / 32 ? part_of(total, warp) : 0;
}

__device__ __forceinline__ void contribute(int total, float own) {
  own = sum_over_lanes(own, 32);
  if (threadIdx.x % 32 == 0) part_of(total, threadIdx.x / 32) = own;
}

// Each quarter of a warp sums one channel, so that all four take six shuffles.
__device__ __forceinline__ void contribute(const float (&own)[kBlockChannels]) {
  const auto exchange = [](float low, float high, int distance) {
    const bool is_high = threadIdx.x & distance;
    return (is_high ? high : low) + __shfl_xor_sync(kAllLanes, is_high ? low : high, distance);
  };
  const float even = exchange(own[0], own[2], 16), odd = exchange(own[1], own[3], 16);
  const float sum = sum_over_lanes(exchange(even, odd, 8), 8);
  if (threadIdx.x % 8 == 0) part_of(kOfChannel + threadIdx.x % 32 / 8, threadIdx.x / 32) = sum;
}

__device__ __forceinline__ float dot(const float (&left)[kVecSize], const float (&right)[kVecSize]) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) sum += left[i] * right[i];
  return sum;
}

// One thread's part of a row: eight columns at a time, which it holds in registers unless the row is wider than the
// block. Unless `kChained`, the launch has no norm but that of its first output. If `kSnug`, each thread has at most
// one vector, which is whole and aligned in every array.
template <int kType, bool kChained, bool kSnug>
class Row {
 public:
  static constexpr int kTerms = kChained ? 3 : 2, kOutputs = kChained ? NIBBLE_NORM_OUTPUTS : 1;

  __device__ Row(const NibbleNorm& norm, unsigned index) : norm_(norm), share_(1.0f / norm.width) {
    const int64_t first = threadIdx.x * kVecSize;
#pragma unroll
    for (int i = 0; i < kTerms; ++i) {
      const NibbleTerm& term = norm.terms[i];
      starts_[i] = term.values ? index % static_cast<unsigned>(term.rows) * term.stride : 0;
      factors_[i] = term.values ? term.scaling.factor : 0;
    }
    if (first >= norm.width) return;
    // A layer's weights have pushed these out of the cache since their last use.
    prefetch(norm.bias, kType, first);
#pragma unroll
    for (int i = 0; i < kOutputs; ++i) prefetch(norm.gains[i], kType, first);
    if (!kChained) return;
    prefetch(norm.terms[0].scaling.gain, kType, first);
    prefetch(norm.terms[1].scaling.gain, kType, first);
    prefetch(norm.inner.gain, kType, first);
  }

  // Calls `work(column)` with each of the thread's vectors in turn.
  template <class Work>
  __device__ __forceinline__ void sweep(Work work) {
#pragma unroll 1
    for (int64_t column = threadIdx.x * kVecSize; column < norm_.width; column += blockDim.x * kVecSize) {
      if (!kSnug && column != held_) hold(column);
      work(column);
      if (kSnug) break;
    }
  }

  // Reads the first vector, and finds the factors of the norms inside the sum.
  __device__ __forceinline__ void start() {
    hold(threadIdx.x * kVecSize);
    if (!kChained) return;
    float values[kVecSize], squares[3] = {};
    if (norm_.terms[0].scaling.gain || norm_.terms[1].scaling.gain) {
      sweep([&](int64_t) {
#pragma unroll
        for (int i = 0; i < 2; ++i) widen(terms_[i], kType, values), squares[i] += dot(values, values);
      });
      contribute(kOfTerm, squares[0]), contribute(kOfTerm + 1, squares[1]);
      __syncthreads();
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const float factor = factor_of(kOfTerm + i, norm_.terms[i].scaling.epsilon);
        if (norm_.terms[i].scaling.gain) factors_[i] *= factor;
      }
    }
    if (norm_.inner.gain) {
      sweep([&](int64_t) { add_pair(values), squares[2] += dot(values, values); });
      contribute(kOfInner, squares[2]);
      __syncthreads();
      inner_factor_ = factor_of(kOfInner, norm_.inner.epsilon) * norm_.inner.factor;
    }
  }

  // What normalizes the row whose squares are in `total`. A whole warp must call it.
  __device__ __forceinline__ float factor_of(int total, float epsilon) const {
    return rsqrtf(sum_over_lanes(part_or_zero(total, threadIdx.x % kMaxWarps), kMaxWarps) * share_ + epsilon);
  }

  // These are of the vector that is held, and zero past the row's end.
  __device__ __forceinline__ void add_up(float (&sums)[kVecSize]) const {
    add_pair(sums);
    if constexpr (kChained) {
      if (norm_.inner.gain) multiply(sums, inner_gain_, inner_factor_), add(sums, terms_[2], factors_[2]);
    }
    add(sums, bias_, 1);
  }

  __device__ __forceinline__ void apply_gain(int output, float factor, float (&sums)[kVecSize]) const {
    multiply(sums, gains_[output], factor);
  }

 private:
  __device__ __forceinline__ void hold(int64_t column) {
    const auto read = [&](const void* array, int64_t start = 0) {
      if (!array || column >= norm_.width) return Vec{};
      if (!kSnug) return fetch(array, kType, start + column, vec_count(norm_.width - column));
      return fetch_aligned(array, kType, start + column);
    };
    held_ = column;
#pragma unroll
    for (int i = 0; i < kTerms; ++i) terms_[i] = read(norm_.terms[i].values, starts_[i]);
#pragma unroll
    for (int i = 0; i < kOutputs; ++i) gains_[i] = read(norm_.gains[i]);
    bias_ = read(norm_.bias);
    if (!kChained) return;
    term_gains_[0] = read(norm_.terms[0].scaling.gain);
    term_gains_[1] = read(norm_.terms[1].scaling.gain);
    inner_gain_ = read(norm_.inner.gain);
  }

  __device__ __forceinline__ void add_pair(float (&sums)[kVecSize]) const {
#pragma unroll
    for (int term = 0; term < 2; ++term) {
      float values[kVecSize];
      widen(terms_[term], kType, values);
      if (kChained && norm_.terms[term].scaling.gain) multiply(values, term_gains_[term], 1);
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) sums[i] = values[i] * factors_[term] + (term > 0 ? sums[i] : -0.0f);
    }
  }

  __device__ __forceinline__ static void multiply(float (&values)[kVecSize], const Vec& vec, float factor) {
    float others[kVecSize];
    widen(vec, kType, others);
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) values[i] = values[i] * factor * others[i];
  }

  __device__ __forceinline__ static void add(float (&values)[kVecSize], const Vec& vec, float factor) {
    float others[kVecSize];
    widen(vec, kType, others);
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) values[i] += others[i] * factor;
  }

  const NibbleNorm& norm_;
  float share_, factors_[kTerms], inner_factor_ = 0;
  int64_t starts_[kTerms], held_;
  Vec terms_[kTerms], gains_[kOutputs], bias_, term_gains_[2], inner_gain_;
};

// Channels past the last one read it again.
__device__ __forceinline__ void load_weights(const NibbleNorm& norm, int first_channel, int64_t column,
                                             float (&weights)[kBlockChannels][kVecSize]) {
  const int64_t stride = ceil_div(int64_t{norm.width}, kVecSize) * kVecSize;
  const int type = norm.weight_type;
  Vec vecs[kBlockChannels];
#pragma unroll
  for (int i = 0; i < kBlockChannels; ++i) {
    const int64_t at = min(first_channel + i, all_channels(norm) - 1) * stride + column;
    vecs[i] = fetch_aligned<true>(norm.weights, type, at);
  }
#pragma unroll
  for (int i = 0; i < kBlockChannels; ++i) widen(vecs[i], type, weights[i]);
}

// With projections, each of a row's blocks finds the norm and its channels in the same pass, and the first stores the
// row. The weights are in registers before the previous launch ends.
template <int kType, bool kChained, bool kSnug, bool kProjects>
__global__ void __launch_bounds__(kMaxWarps * 32) norm_kernel(const __grid_constant__ NibbleNorm norm) {
  const unsigned per_row = kProjects ? ceil_div(all_channels(norm), kBlockChannels) : 1, index = blockIdx.x / per_row;
  const int first_channel = blockIdx.x % per_row * kBlockChannels, channel = first_channel + threadIdx.x / 8;
  const bool has_channel = kProjects && threadIdx.x < 32 && threadIdx.x % 8 == 0 && channel < all_channels(norm);
  const int64_t first = threadIdx.x * kVecSize;
  if (norm.precedes_layer) release_next();
  Row<kType, kChained, kSnug> row(norm, index);
  const float bias = has_channel ? load_early(norm.biases + channel) : 0.0f;
  float weights[kBlockChannels][kVecSize];
  if (kProjects && first < norm.width) load_weights(norm, first_channel, first, weights);
  follow_previous();

  row.start();
  // The channels' sums are not normalized yet.
  float sums[kVecSize], squares = 0, products[kBlockChannels] = {};
  row.sweep([&](int64_t column) {
    row.add_up(sums);
    squares += dot(sums, sums);
    if (!kProjects) return;
    if (!kSnug && column != first) load_weights(norm, first_channel, column, weights);
    row.apply_gain(0, 1, sums);
#pragma unroll
    for (int i = 0; i < kBlockChannels; ++i) products[i] += dot(sums, weights[i]);
  });
  contribute(kOfSum, squares);
  if (kProjects) contribute(products);
  __syncthreads();
  const float factor = row.factor_of(kOfSum, norm.epsilon);
  if (kProjects && threadIdx.x < 32) {
    const int total = kOfChannel + threadIdx.x / 8, warp = threadIdx.x % 8;
    const float product = sum_over_lanes(part_or_zero(total, warp) + part_or_zero(total, warp + 8), 8);
    if (has_channel) store_projection<kType>(norm, index, channel, product * factor + bias);
  }
  if (first_channel > 0) return;

  row.sweep([&](int64_t column) {
    const int count = kSnug ? kVecSize : vec_count(norm.width - column);
    const int64_t at = int64_t{index} * norm.width + column;
    row.add_up(sums);
#pragma unroll
    for (int output = 0; output < row.kOutputs; ++output) {
      if (output > 0 && !norm.outputs[output]) continue;
      float results[kVecSize];
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) results[i] = sums[i];
      row.apply_gain(output, factor, results);
      put(norm.outputs[output], kType, at, narrow(results, kType), count);
    }
    if (norm.sum) put(norm.sum, kType, at, narrow(sums, kType), count);
  });
}

template <int kType, bool kChained, bool kSnug>
cudaError_t launch_as(const NibbleNorm& norm, const Target& target) {
  const int warps = norm.width < kMaxWarps * 32 * kVecSize ? ceil_div(norm.width, 32 * kVecSize) : kMaxWarps;
  const int threads = warps * 32, bytes = kTotals * kMaxWarps * sizeof(float);
  const int64_t blocks = norm.rows * ceil_div(all_channels(norm), kBlockChannels);
  if (norm.weights && !norm.projects_apart) {
    return launch<norm_kernel<kType, kChained, kSnug, true>>(target, blocks, threads, bytes, norm);
  }
  const cudaError_t error = launch<norm_kernel<kType, kChained, kSnug, false>>(target, norm.rows, threads, bytes, norm);
  return error == cudaSuccess && norm.weights ? launch_projections<kType>(norm, target) : error;
}

inline bool is_snug(const NibbleNorm& norm) {
  uintptr_t addresses = reinterpret_cast<uintptr_t>(norm.bias) | reinterpret_cast<uintptr_t>(norm.inner.gain);
  for (const void* gain : norm.gains) addresses |= reinterpret_cast<uintptr_t>(gain);
  for (const NibbleTerm& term : norm.terms) {
    addresses |= reinterpret_cast<uintptr_t>(term.values) | reinterpret_cast<uintptr_t>(term.scaling.gain);
    addresses |= term.stride * bytes_of(norm.type);
  }
  return addresses % 16 == 0 && norm.width % kVecSize == 0 && norm.width <= kMaxWarps * 32 * kVecSize;
}

}  // namespace normalizing

cudaError_t launch_norm(const NibbleNorm& norm, const Target& target) {
  using namespace normalizing;
  const bool is_chained =
      norm.terms[0].scaling.gain || norm.terms[1].scaling.gain || norm.inner.gain || norm.outputs[1] || norm.outputs[2];
  return with_type(norm.type, [&](auto type) {
    constexpr int kType = decltype(type)::value;
    if (is_snug(norm))
      return is_chained ? launch_as<kType, true, true>(norm, target) : launch_as<kType, false, true>(norm, target);
    return is_chained ? launch_as<kType, true, false>(norm, target) : launch_as<kType, false, false>(norm, target);
  });
}

}  // namespace nibble

NIBBLE_ENTRY(norm, NibbleNorm, "normalizing rows")
