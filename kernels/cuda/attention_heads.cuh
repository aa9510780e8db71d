// Where a sequence's tokens lie, and how a new token's heads are normalized and rotated.
#pragma once

#include "decoder.cuh"
#include "vec.cuh"

namespace nibble::attending {

constexpr int kThreads = 128;

struct Sequence {
  int past;   // positions before this step
  int held;   // those of them that the cache has, from row 0
  int fresh;  // this step's tokens, without the padding
};

__device__ __forceinline__ int rows_held(const NibbleAttention& a, int length) {
  if (!a.window_cache || length <= a.capacity) return length;
  const int evicted_at_once = a.capacity - a.window + 1;
  return length - ceil_div(length - a.capacity, evicted_at_once) * evicted_at_once;
}

__device__ __forceinline__ Sequence find_sequence(const NibbleAttention& a, int batch) {
  const int length = min(max(load_early(a.last_positions + batch), 0), a.max_length - 1) + 1;
  const int fresh = min(length, a.tokens);
  return {length - fresh, rows_held(a, length - fresh), fresh};
}

// Keys and values, each [batch][kv_heads][capacity][head_dim].
struct Cache {
  void* keys;
  void* values;
  int capacity;
};

// One head of one new token.
struct Head {
  const void* array;
  int64_t first;     // element
  const void* gain;  // or null
  float epsilon;
  int rotary_size;
  int position;
};

__device__ __forceinline__ Head query_head(const NibbleAttention& a, const Sequence& sequence, int batch, int token,
                                           int head) {
  const int64_t first = (int64_t{batch} * a.tokens + token) * a.query_stride + int64_t{head} * a.head_dim;
  return {a.query, first, a.query_gain, a.query_epsilon, a.rotary_size, sequence.past + token};
}

__device__ __forceinline__ Head cached_head(const NibbleAttention& a, const Sequence& sequence, int batch, int token,
                                            int head, bool is_value) {
  const int64_t first = (int64_t{batch} * a.tokens + token) * a.key_stride + int64_t{head} * a.head_dim;
  if (is_value) return {a.value, first, nullptr, 0, 0, 0};
  return {a.key, first, a.key_gain, a.key_epsilon, a.rotary_size, sequence.past + token};
}

// The head's vector at `column`, or zeros unless `wanted`. A whole warp must call it, `lanes` consecutive ones for each
// head.
template <int kType>
__device__ __forceinline__ Vec prepare_vec(const NibbleAttention& a, const Head& head, int column, int lanes,
                                           bool wanted) {
  const int half = head.rotary_size / 2;
  const bool rotates = wanted && column < head.rotary_size, in_first_half = column < half;
  const int partner = in_first_half ? column + half : column - half;
  Vec own_bits = {}, own_gain = {}, other_bits = {}, other_gain = {}, cosine_bits = {}, sine_bits = {};
  if (wanted) own_bits = fetch(head.array, kType, head.first + column);
  if (wanted && head.gain) own_gain = fetch(head.gain, kType, column);
  if (rotates) {
    // Interleaved, two lanes share a vector of angles.
    const int angle = a.interleaved ? column / (2 * kVecSize) * kVecSize : min(column, partner);
    cosine_bits = fetch(a.cosines, kType, int64_t{head.position} * half + angle);
    sine_bits = fetch(a.sines, kType, int64_t{head.position} * half + angle);
    if (!a.interleaved) other_bits = fetch(head.array, kType, head.first + partner);
    if (!a.interleaved && head.gain) other_gain = fetch(head.gain, kType, partner);
  }

  float own[kVecSize], other[kVecSize];
  widen(own_bits, kType, own);
  widen(other_bits, kType, other);
  if (a.key_gain) {
    float squares = 0, own_gains[kVecSize], other_gains[kVecSize];
#pragma unroll
    for (const float value : own) squares += value * value;
    squares = sum_over_lanes(squares, lanes);
    if (wanted && head.gain) {
      const float factor = 1.0f / sqrtf(squares / a.head_dim + head.epsilon);
      widen(own_gain, kType, own_gains);
      widen(other_gain, kType, other_gains);
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) own[i] *= factor * own_gains[i], other[i] *= factor * other_gains[i];
    }
  }
  if (!rotates) return narrow(own, kType);

  float cosines[kVecSize], sines[kVecSize], rotated[kVecSize];
  widen(cosine_bits, kType, cosines);
  widen(sine_bits, kType, sines);
  const bool is_second = column / kVecSize % 2 != 0;
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) {
    if (a.interleaved) {
      const float cosine = is_second ? cosines[4 + i / 2] : cosines[i / 2];
      const float sine = is_second ? sines[4 + i / 2] : sines[i / 2];
      rotated[i] = own[i] * cosine + own[i ^ 1] * (i % 2 ? sine : -sine);
    } else {
      rotated[i] = own[i] * cosines[i] + other[i] * (in_first_half ? -sines[i] : sines[i]);
    }
  }
  return narrow(rotated, kType);
}

enum class Fill {
  kAppend,  // the new rows only
  kExtend,  // the old rows, the new ones, then zeros
  kEvict,   // from a cache that has both, the rows that the window cache keeps; then zeros
};

cudaError_t launch_fill(const NibbleAttention& a, Fill fill, const Cache& from, const Cache& to, const Target& target);

}  // namespace nibble::attending
