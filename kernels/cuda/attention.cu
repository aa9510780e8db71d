// Attention's kernels, and the order in which they are launched.
#include "attention_block.cuh"
#include "hopper_attention.cuh"

namespace nibble {
namespace attending {

template <class Form>
__global__ void __launch_bounds__(Form::kThreads, Form::kBlocks)
    attention_kernel(const __grid_constant__ NibbleAttention a, const __grid_constant__ Cache cache,
                     const __grid_constant__ Group group, int stages, bool appends) {
  const BlockAttention<Form> block(a, cache, group, stages, appends);
  block.is_past_context() ? follow_previous() : block.run();
}

template <int kType, int kHeadDim, int kRows>
cudaError_t launch_form(const NibbleAttention& a, const Cache& cache, bool appends, const Target& target) {
  using Form = BlockForm<kType, kHeadDim, kRows>;
  static_assert(Form::shared_bytes(2 * Form::kLeastStages) <= kMaxSharedBytes);
  const int64_t blocks = int64_t{Form::count_tiles(a)} * a.batch * a.kv_heads * a.splits;
  int room = 0;
  NIBBLE_TRY(find_shared_bytes(target, room));
  const int stages = Form::count_stages(a, cache, room), shared_bytes = Form::shared_bytes(stages * cache.parts());
  NIBBLE_TRY(launch<attention_kernel<Form>>(target, blocks, Form::kThreads, shared_bytes, a, cache, Group(a), stages,
                                            appends));
  return a.splits == 1 ? cudaSuccess : launch_merge(a, Form::kTileKeys, target);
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
    NIBBLE_TRY(launch_fill(a, Fill::kStage, past, staged, target));
    NIBBLE_TRY(attend(a, staged, false, target));
    return launch_fill(a, Fill::kEvict, staged, present, target);
  }
  if (!appends) NIBBLE_TRY(launch_fill(a, in_place ? Fill::kAppend : Fill::kExtend, past, present, target));
  return attend(a, present, appends, target);
}

}  // namespace nibble

NIBBLE_ENTRY(attention, NibbleAttention, "attending")
