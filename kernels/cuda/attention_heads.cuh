// Where a sequence's tokens lie, in the step's inputs.
#pragma once

#include "attention_pages.cuh"

namespace nibble::attending {

// Calls `work` with the smallest size that kernels exist for and that holds the head, as a compile-time constant.
template <class Work>
auto with_head(int head_dim, Work work) {
  if (head_dim <= 64) return work(std::integral_constant<int, 64>{});
  if (head_dim <= 128) return work(std::integral_constant<int, 128>{});
  if (head_dim <= 256) return work(std::integral_constant<int, 256>{});
  if (head_dim <= 512) return work(std::integral_constant<int, 512>{});
  return work(std::integral_constant<int, NIBBLE_MAX_HEAD_DIM>{});
}

// Divides by a multiplication, in a tenth of a division's time. Exact for numbers below 2^30.
class Divisor {
 public:
  explicit Divisor(int size) : size(size) {
    while (int64_t{1} << shift_ < int64_t{size} << 30) ++shift_;
    inverse_ = ceil_div(int64_t{1} << shift_, size);
  }

  __device__ int quotient(int number) const { return uint64_t{inverse_} * static_cast<uint32_t>(number) >> shift_; }
  __device__ int rest(int number) const { return number - quotient(number) * size; }

  int size;

 private:
  uint32_t inverse_, shift_ = 0;
};

// The query heads of one key head. Rows of queries count through [token][head of the group].
struct Group : Divisor {
  explicit Group(const NibbleAttention& a) : Divisor(a.heads / a.kv_heads) {}

  __device__ int token_of(int row) const { return quotient(row); }
  __device__ int head_of(int row, int kv_head) const { return kv_head * size + rest(row); }
};

struct Sequence {
  int index;
  int first;   // its first token, among those of all sequences
  int tokens;  // whose output its blocks write
  int past;    // positions before this step
  int held;    // those of them that the cache has, from row 0
  int fresh;   // this step's tokens, without the padding
};

__device__ __forceinline__ int rows_held(const NibbleAttention& a, int length) {
  if (!a.window_cache || length <= a.capacity) return length;
  const int evicted_at_once = a.capacity - a.window + 1;
  return length - ceil_div(length - a.capacity, evicted_at_once) * evicted_at_once;
}

__device__ __forceinline__ Sequence find_sequence(const NibbleAttention& a, int batch) {
  const int length = min(max(load_early(a.last_positions + batch), 0), a.max_length - 1) + 1;
  const int fresh = min(length, a.tokens);
  return {batch, batch * a.tokens, a.tokens, length - fresh, rows_held(a, length - fresh), fresh};
}

// A paged one. With bad lengths it has no tokens.
__device__ __forceinline__ Sequence find_packed(const NibbleAttention& a, int index) {
  const int first = load_early(a.pages.cumulative + index), end = load_early(a.pages.cumulative + index + 1);
  const int past = load_early(a.pages.past_lengths + index);
  if (first < 0 || end < first || end > a.tokens || past < 0 || past > a.max_length - (end - first)) return {index};
  return {index, first, end - first, past, past, end - first};
}

// The paged one that has this token. For padding it has no tokens.
__device__ __forceinline__ Sequence find_owner(const NibbleAttention& a, int token) {
  int low = 0;
#pragma unroll 1
  for (int high = a.batch; high - low > 1;) {
    const int middle = low + (high - low) / 2;
    (load_early(a.pages.cumulative + middle) <= token ? low : high) = middle;
  }
  const Sequence sequence = find_packed(a, low);
  return token >= sequence.first && token - sequence.first < sequence.fresh ? sequence : Sequence{};
}

// Those of a tile's queries.
__device__ __forceinline__ Visible visible_to_tile(const NibbleAttention& a, const Group& group,
                                                   const Sequence& sequence, int first_row, int rows) {
  const int first_token = group.token_of(first_row);
  const int end_token = min(group.token_of(first_row + rows - 1) + 1, sequence.fresh);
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

__device__ __forceinline__ Head query_head(const NibbleAttention& a, const Sequence& sequence, int token, int head) {
  const int64_t first = (sequence.first + token) * a.query_stride + int64_t{head} * a.head_dim;
  return {a.query, first, a.query_gain, a.query_epsilon, a.rotary_size, sequence.past + token};
}

__device__ __forceinline__ Head cached_head(const NibbleAttention& a, const Sequence& sequence, int token, int head,
                                            bool is_value) {
  const int64_t stride = is_value ? a.value_stride : a.key_stride;
  const int64_t first = (sequence.first + token) * stride + int64_t{head} * a.head_dim;
  if (is_value) return {a.value, first, a.value_gain, a.value_epsilon, 0, 0};
  return {a.key, first, a.key_gain, a.key_epsilon, a.rotary_size, sequence.past + token};
}

// As fetch(), in a tenth of the instructions if the address is known to be aligned.
template <int kType, bool kIsAligned = true>
__device__ __forceinline__ Vec fetch_vec(const void* array, int64_t index = 0) {
  if constexpr (!kIsAligned) return fetch(array, kType, index);
  const uint4* from = reinterpret_cast<const uint4*>(static_cast<const char*>(array) + index * bytes_of(kType));
  const uint4 low = load(from), high = kType == NIBBLE_F32 ? load(from + 1) : uint4{};
  return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

enum class Fill {
  kAppend,  // the new rows only
  kStage,   // the old rows and the new ones
  kExtend,  // those, then zeros
  kEvict,   // from a cache that has both, the rows that the window cache keeps; then zeros
  kPages,   // the new rows of a paged step
};

cudaError_t launch_fill(const NibbleAttention& a, Fill fill, const Cache& from, const Cache& to, const Target& target);

}  // namespace nibble::attending
