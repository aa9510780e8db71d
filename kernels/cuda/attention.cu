// Attention's kernels, and the order in which they are launched.
#include "attention_block.cuh"
#include "hopper_attention.cuh"

namespace nibble {
namespace attending {

// The partial results that one thread merges.
constexpr int kMergeBatch = 2;
static_assert(NIBBLE_MAX_SPLITS <= 32 * kMergeBatch);

template <int kType, int kHeadDim, int kRows>
__global__ void __launch_bounds__(kThreads, kHeadDim == 64 ? 3 : 2)
    attention_kernel(const __grid_constant__ NibbleAttention a, const __grid_constant__ Cache cache, bool appends) {
  const BlockAttention<kType, kHeadDim, kRows> block(a, cache, appends);
  if constexpr (kRows == 16) block.prefetch_inputs();
  follow_previous();
  block.run();
}

// `lanes` neighbouring threads take a vector of the output, and each of them a batch of its splits. An empty split
// changes no bit, so the result does not depend on how many follow the context.
__global__ void __launch_bounds__(kThreads)
    merge_kernel(const __grid_constant__ NibbleAttention a, int64_t vecs, int lanes) {
  const int64_t vec = int64_t{blockIdx.x} * (kThreads / lanes) + threadIdx.x / lanes;
  const int64_t query = vec / (a.head_dim / kVecSize);
  const int column = vec * kVecSize - query * a.head_dim, first = threadIdx.x % lanes * kMergeBatch;
  release_next();  // Only attention reads a cache early, and only after a layer.
  follow_previous();
  Partial whole;
  if (vec < vecs && first < a.splits) {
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
#pragma unroll 1
  for (int distance = 1; distance < lanes; distance *= 2) whole.merge(whole.of_lane(distance));
  if (vec < vecs && first == 0) write_output(a, a.type, query, column, whole);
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
  if (a.tile_rows == NIBBLE_HOPPER_TILE) return attend_on_hopper(a, cache, target);
  NIBBLE_TRY(with_type(a.type, [&](auto type) {
    constexpr int kType = decltype(type)::value;
    const auto small = a.tile_rows == 16 ? launch_form<kType, 64, 16> : launch_form<kType, 64, 64>;
    const auto large = a.tile_rows == 16 ? launch_form<kType, 128, 16> : launch_form<kType, 128, 64>;
    return (a.head_dim <= 64 ? small : large)(a, cache, appends, target);
  }));
  if (a.splits == 1) return cudaSuccess;
  const int64_t vecs = int64_t{a.batch} * a.tokens * a.heads * (a.head_dim / kVecSize);
  int lanes = 1;
  while (lanes * kMergeBatch < a.splits) lanes *= 2;
  return launch<merge_kernel>(target, ceil_div(vecs * lanes, kThreads), kThreads, 0, a, vecs, lanes);
}

}  // namespace attending

cudaError_t launch_attention(const NibbleAttention& a, const Target& target) {
  using namespace attending;
  const Cache past{const_cast<void*>(a.past_key), const_cast<void*>(a.past_value), a.past_capacity};
  const Cache present{a.present_key, a.present_value, a.capacity};
  const bool in_place = past.keys == present.keys && past.values == present.values;
  const bool appends = in_place && a.tokens == 1 && a.tile_rows == 16 && a.heads / a.kv_heads <= 16;
  if (a.window_cache && !(appends && a.capacity >= 2 * a.window)) {
    // A step may read rows that it evicts.
    const int rows = a.capacity + a.tokens;
    const int64_t bytes = int64_t{a.batch} * a.kv_heads * rows * a.head_dim * bytes_of(a.type);
    const Cache staged{a.staged, static_cast<char*>(a.staged) + bytes, rows};
    NIBBLE_TRY(launch_fill(a, Fill::kExtend, past, staged, target));
    NIBBLE_TRY(attend(a, staged, false, target));
    return launch_fill(a, Fill::kEvict, staged, present, target);
  }
  if (!appends) NIBBLE_TRY(launch_fill(a, in_place ? Fill::kAppend : Fill::kExtend, past, present, target));
  return attend(a, present, appends, target);
}

}  // namespace nibble

NIBBLE_ENTRY(attention, NibbleAttention, "attending")
