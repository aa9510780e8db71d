// Attention's kernels, and the order in which they are launched.
#include "attention_block.cuh"

namespace nibble {
namespace attending {

// Partial results that are in flight at once.
constexpr int kMergeBatch = 8;

template <int kType, int kHeadDim, int kRows>
__global__ void __launch_bounds__(kThreads, kHeadDim == 64 ? 3 : 2)
    attention_kernel(const __grid_constant__ NibbleAttention a, const __grid_constant__ Cache cache, bool appends) {
  const BlockAttention<kType, kHeadDim, kRows> block(a, cache, appends);
  if constexpr (kRows == 16) block.prefetch_inputs();
  follow_previous();
  block.run();
}

// A thread takes a vector of the output.
__global__ void __launch_bounds__(kThreads) merge_kernel(const __grid_constant__ NibbleAttention a, int64_t vecs) {
  const int64_t vec = int64_t{blockIdx.x} * kThreads + threadIdx.x, query = vec / (a.head_dim / kVecSize);
  const int column = vec * kVecSize - query * a.head_dim;
  follow_previous();
  if (vec >= vecs) return;
  Partial whole;
  for (int first = 0; first < a.splits; first += kMergeBatch) {
    Partial parts[kMergeBatch];
#pragma unroll
    for (int i = 0; i < kMergeBatch; ++i) {
      const float* partial = partial_of(a, query, min(first + i, a.splits - 1));
      const uint4* sums = reinterpret_cast<const uint4*>(partial + column);
      parts[i] = {load(sums), load(sums + 1), load(reinterpret_cast<const float2*>(partial + a.head_dim))};
    }
#pragma unroll
    for (int i = 0; i < kMergeBatch; ++i) {
      if (first + i < a.splits) whole.merge(parts[i]);
    }
  }
  write_output(a, a.type, query, column, whole);
}

template <int kType, int kHeadDim, int kRows>
cudaError_t launch_form(const NibbleAttention& a, const Cache& cache, bool appends, const Target& target) {
  using Block = BlockAttention<kType, kHeadDim, kRows>;
  static_assert(Block::kSharedBytes <= kMaxSharedBytes);
  const int64_t blocks = int64_t{Block::count_tiles(a)} * a.batch * a.kv_heads * a.splits;
  return launch<attention_kernel<kType, kHeadDim, kRows>>(target, blocks, kThreads, Block::kSharedBytes, a, cache,
                                                          appends);
}

inline cudaError_t attend(const NibbleAttention& a, const Cache& cache, bool appends, const Target& target) {
  NIBBLE_TRY(with_type(a.type, [&](auto type) {
    constexpr int kType = decltype(type)::value;
    const auto small = a.tile_rows == 16 ? launch_form<kType, 64, 16> : launch_form<kType, 64, 64>;
    const auto large = a.tile_rows == 16 ? launch_form<kType, 128, 16> : launch_form<kType, 128, 64>;
    return (a.head_dim <= 64 ? small : large)(a, cache, appends, target);
  }));
  if (a.splits == 1) return cudaSuccess;
  const int64_t vecs = int64_t{a.batch} * a.tokens * a.heads * (a.head_dim / kVecSize);
  return launch<merge_kernel>(target, ceil_div(vecs, kThreads), kThreads, 0, a, vecs);
}

}  // namespace attending

cudaError_t launch_attention(const NibbleAttention& a, const Target& target) {
  using namespace attending;
  const Cache past{const_cast<void*>(a.past_key), const_cast<void*>(a.past_value), a.past_capacity};
  const Cache present{a.present_key, a.present_value, a.capacity};
  if (a.window_cache) {
    // A step may read rows that it evicts.
    const int rows = a.capacity + a.tokens;
    const int64_t bytes = int64_t{a.batch} * a.kv_heads * rows * a.head_dim * bytes_of(a.type);
    const Cache staged{a.staged, static_cast<char*>(a.staged) + bytes, rows};
    NIBBLE_TRY(launch_fill(a, Fill::kExtend, past, staged, target));
    NIBBLE_TRY(attend(a, staged, false, target));
    return launch_fill(a, Fill::kEvict, staged, present, target);
  }
  const bool in_place = past.keys == present.keys && past.values == present.values;
  const bool appends = in_place && a.tokens == 1 && a.tile_rows == 16 && a.heads / a.kv_heads <= 16;
  if (!appends) NIBBLE_TRY(launch_fill(a, in_place ? Fill::kAppend : Fill::kExtend, past, present, target));
  return attend(a, present, appends, target);
}

}  // namespace nibble

NIBBLE_ENTRY(attention, NibbleAttention, "attending")
