// Where a sequence's tokens lie, and how a new token's heads are normalized and rotated.
#pragma once

#include "decoder.cuh"
#include "vec.cuh"

namespace nibble::attending {

// Calls `work` with the smallest size that kernels exist for and that holds the head, as a compile-time constant.
template <class Work>
cudaError_t with_head(int head_dim, Work work) {
  if (head_dim <= 64) return work(std::integral_constant<int, 64>{});
  if (head_dim <= 128) return work(std::integral_constant<int, 128>{});
  if (head_dim <= 256) return work(std::integral_constant<int, 256>{});
  return work(std::integral_constant<int, NIBBLE_MAX_HEAD_DIM>{});
}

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

  __host__ __device__ bool has_keys_only() const { return keys == values; }
};

// The rows of the cache that some queries see.
struct Visible {
  int first;
  int end;
};

// Those of a tile's queries, whose rows count through [token][head of the group].
__device__ __forceinline__ Visible visible_to_tile(const NibbleAttention& a, const Sequence& sequence, int first_row,
                                                   int rows) {
  const int group = a.heads / a.kv_heads;
  const int first_token = first_row / group, end_token = min((first_row + rows - 1) / group + 1, sequence.fresh);
  const int first = max(sequence.held + first_token + 1 - a.window, 0);
  return {first, first_token < end_token ? sequence.held + end_token : first};
}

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
  const int64_t stride = is_value ? a.value_stride : a.key_stride;
  const int64_t first = (int64_t{batch} * a.tokens + token) * stride + int64_t{head} * a.head_dim;
  if (is_value) return {a.value, first, a.value_gain, a.value_epsilon, 0, 0};
  return {a.key, first, a.key_gain, a.key_epsilon, a.rotary_size, sequence.past + token};
}

// A vector of a head, with all that it takes to normalize and rotate it.
template <int kType>
class RawVec {
 public:
  // It stays zero unless this is called.
  __device__ __forceinline__ void start(const NibbleAttention& a, const Head& head, int column) {
    own_ = fetch(head.array, kType, head.first + column);
    if (head.gain) own_gain_ = fetch(head.gain, kType, column);
    if (column >= head.rotary_size) return;
    const int half = head.rotary_size / 2, partner = column < half ? column + half : column - half;
    // Interleaved, two lanes share a vector of angles.
    const int angle = a.interleaved ? column / (2 * kVecSize) * kVecSize : min(column, partner);
    cosines_ = fetch(a.cosines, kType, int64_t{head.position} * half + angle);
    sines_ = fetch(a.sines, kType, int64_t{head.position} * half + angle);
    if (!a.interleaved) other_ = fetch(head.array, kType, head.first + partner);
    if (!a.interleaved && head.gain) other_gain_ = fetch(head.gain, kType, partner);
  }

  __device__ __forceinline__ float squares() const {
    float own[kVecSize], sum = 0;
    widen(own_, kType, own);
#pragma unroll
    for (const float value : own) sum += value * value;
    return sum;
  }

  // `factor` is the norm's.
  __device__ __forceinline__ Vec finish(const NibbleAttention& a, const Head& head, int column, float factor) const {
    if (!head.gain && column >= head.rotary_size) return own_;
    float own[kVecSize], other[kVecSize], cosines[kVecSize], sines[kVecSize], rotated[kVecSize];
    normalize(head, own_, own_gain_, factor, own);
    if (column >= head.rotary_size) return narrow(own, kType);
    normalize(head, other_, other_gain_, factor, other);
    widen(cosines_, kType, cosines);
    widen(sines_, kType, sines);
    const bool is_second = column / kVecSize % 2 != 0, in_first_half = column < head.rotary_size / 2;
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

 private:
  static __device__ __forceinline__ void normalize(const Head& head, const Vec& vec, const Vec& gain, float factor,
                                                   float (&values)[kVecSize]) {
    widen(vec, kType, values);
    if (!head.gain) return;
    float gains[kVecSize];
    widen(gain, kType, gains);
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) values[i] *= factor * gains[i];
  }

  Vec own_ = {}, own_gain_ = {}, other_ = {}, other_gain_ = {}, cosines_ = {}, sines_ = {};
};

// Calls `take(column, vec)` for this lane's kVecs vectors of a head, which `lanes` consecutive ones share out. They are
// zero past the head's end, and unless `wanted`. A whole warp must call it.
template <int kType, int kVecs, class Take>
__device__ __forceinline__ void prepare_head(const NibbleAttention& a, const Head& head, int lanes, bool wanted,
                                             Take take) {
  const auto column = [&](int i) -> int { return (i * lanes + threadIdx.x % lanes) * kVecSize; };
  RawVec<kType> raw[kVecs];
#pragma unroll
  for (int i = 0; i < kVecs; ++i) {
    if (wanted && column(i) < a.head_dim) raw[i].start(a, head, column(i));
  }
  float factor = 0;
  if (a.query_gain || a.key_gain || a.value_gain) {
    float squares = 0;
#pragma unroll
    for (const RawVec<kType>& vec : raw) squares += vec.squares();
    factor = rsqrtf(sum_over_lanes(squares, lanes) / a.head_dim + head.epsilon);
  }
#pragma unroll
  for (int i = 0; i < kVecs; ++i) {
    take(column(i), raw[i].finish(a, head, column(i), wanted && column(i) < a.head_dim ? factor : 0));
  }
}

enum class Fill {
  kAppend,  // the new rows only
  kExtend,  // the old rows, the new ones, then zeros
  kEvict,   // from a cache that has both, the rows that the window cache keeps; then zeros
};

cudaError_t launch_fill(const NibbleAttention& a, Fill fill, const Cache& from, const Cache& to, const Target& target);

}  // namespace nibble::attending
