// Attention's kernels, and the order in which they are launched.
#include "attention_block.cuh"
#include "hopper_attention.cuh"

namespace nibble {
namespace attending {

constexpr int kMergeThreads = 128;
// The partial results that one thread merges.
constexpr int kMergeBatch = 2;
static_assert(NIBBLE_MAX_SPLITS <= 32 * kMergeBatch);

template <class Form>
__global__ void __launch_bounds__(Form::kThreads, Form::kBlocks)
    attention_kernel(const __grid_constant__ NibbleAttention a, const __grid_constant__ Cache cache, bool appends) {
  const BlockAttention<Form> block(a, cache, appends);
  if (block.is_past_context()) return follow_previous();
  if constexpr (Form::kDecodes) block.prefetch_inputs();
  follow_previous();
  block.run();
}

// `lanes` neighbouring threads take a vector of the output, and each of them a batch of its splits. A split that is
// left out changes no bit, so the result does not depend on how many follow the context.
__global__ void __launch_bounds__(kMergeThreads)
    merge_kernel(const __grid_constant__ NibbleAttention a, int vecs, int lanes, int tile_keys) {
  release_next();  // Only attention reads a cache early, and only after a layer.
  const int vec = blockIdx.x * (kMergeThreads / lanes) + threadIdx.x / lanes, row_vecs = a.head_dim / kVecSize;
  const int query = min(vec, vecs - 1) / row_vecs, column = vec % row_vecs * kVecSize;
  const int head = query % a.heads, token = query / a.heads % a.tokens, group = a.heads / a.kv_heads;
  const Sequence sequence = find_sequence(a, query / a.heads / a.tokens);
  const int first_row = (token * group + head % group) / a.tile_rows * a.tile_rows;
  const Visible context = visible_to_tile(a, sequence, first_row, a.tile_rows);
  const int splits = ceil_div(context.end - context.first, keys_per_split(a, context, tile_keys));
  const int first = threadIdx.x % lanes * kMergeBatch;
  follow_previous();
  Partial whole;
  Vec gates = {};
  if (vec < vecs && token < sequence.fresh && first < splits) {
    Partial parts[kMergeBatch];
#pragma unroll
    for (int i = 0; i < kMergeBatch; ++i) {
      const float* partial = partial_of(a, query, min(first + i, splits - 1));
      const uint4* sums = reinterpret_cast<const uint4*>(partial + column);
      parts[i] = {load(sums), load(sums + 1), load(reinterpret_cast<const float2*>(partial + a.head_dim))};
    }
    if (a.gate && first == 0) gates = fetch(a.gate, a.type, gates_of(a, query / a.heads, head) + column);
#pragma unroll
    for (int i = 0; i < kMergeBatch; ++i) {
      if (first + i < splits) whole.merge(parts[i]);
    }
  }
#pragma unroll 1
  for (int distance = 1; distance < lanes; distance *= 2) whole.merge(whole.of_lane(distance));
  if (vec < vecs && first == 0) write_output(a, a.type, query, column, whole, gates);
}

template <int kType, int kHeadDim, int kRows>
cudaError_t launch_form(const NibbleAttention& a, const Cache& cache, bool appends, const Target& target) {
  using Form = BlockForm<kType, kHeadDim, kRows>;
  const int64_t blocks = int64_t{Form::count_tiles(a)} * a.batch * a.kv_heads * a.splits;
  NIBBLE_TRY(launch<attention_kernel<Form>>(target, blocks, Form::kThreads, Form::kSharedBytes, a, cache, appends));
  if (a.splits == 1) return cudaSuccess;
  const int vecs = a.batch * a.tokens * a.heads * (a.head_dim / kVecSize);
  int lanes = 1;
  while (lanes * kMergeBatch < a.splits) lanes *= 2;
  return launch<merge_kernel>(target, ceil_div(vecs, kMergeThreads / lanes), kMergeThreads, 0, a, vecs, lanes,
                              int{Form::kTileKeys});
}

template <int kType, int kHeadDim>
cudaError_t launch_head(const NibbleAttention& a, const Cache& cache, bool appends, const Target& target) {
  if constexpr (kHeadDim * bytes_of(kType) <= NIBBLE_TALL_TILE_BYTES) {
    if (a.tile_rows == 64) return launch_form<kType, kHeadDim, 64>(a, cache, appends, target);
  }
  return launch_form<kType, kHeadDim, 16>(a, cache, appends, target);
}

inline cudaError_t attend(const NibbleAttention& a, const Cache& cache, bool appends, const Target& target) {
  if (a.tile_rows == NIBBLE_HOPPER_TILE) return attend_on_hopper(a, cache, target);
  return with_type(a.type, [&](auto type) {
    return with_head(a.head_dim, [&](auto head) {
      return launch_head<decltype(type)::value, decltype(head)::value>(a, cache, appends, target);
    });
  });
}

}  // namespace attending

cudaError_t launch_attention(const NibbleAttention& a, const Target& target) {
  using namespace attending;
  const Cache past{const_cast<void*>(a.past_key), const_cast<void*>(a.past_value), a.past_capacity};
  const Cache present{a.present_key, a.present_value, a.capacity};
  const bool in_place = past.keys == present.keys && past.values == present.values;
  const bool appends = in_place && a.tokens == 1 && a.tile_rows == 16;
  if (a.window_cache && !(appends && a.capacity >= 2 * a.window)) {
    // A step may read rows that it evicts.
    const int rows = a.capacity + a.tokens;
    const int64_t bytes = int64_t{a.batch} * a.kv_heads * rows * a.head_dim * bytes_of(a.type);
    const Cache staged{a.staged, static_cast<char*>(a.staged) + (present.has_keys_only() ? 0 : bytes), rows};
    NIBBLE_TRY(launch_fill(a, Fill::kExtend, past, staged, target));
    NIBBLE_TRY(attend(a, staged, false, target));
    return launch_fill(a, Fill::kEvict, staged, present, target);
  }
  if (!appends) NIBBLE_TRY(launch_fill(a, in_place ? Fill::kAppend : Fill::kExtend, past, present, target));
  return attend(a, present, appends, target);
}

}  // namespace nibble

NIBBLE_ENTRY(attention, NibbleAttention, "attending")
