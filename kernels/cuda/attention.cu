// Attention's kernels, and the order in which they are launched.
#include "attention_block.cuh"
#include "hopper_attention.cuh"

namespace nibble {
namespace attending {

template <class Form, int kBlocks>
__global__ void __launch_bounds__(Form::kThreads, kBlocks)
    attention_kernel(const __grid_constant__ NibbleAttention a, const __grid_constant__ Cache cache,
                     const __grid_constant__ Tiles tiles, int stages, bool appends) {
  if (tiles.scope == Scope::kListed) follow_previous();
  const BlockAttention<Form> block(a, cache, tiles, appends);
  block.is_idle() ? follow_previous() : block.run(stages);
}

template <int kType, int kHeadDim, int kRows>
cudaError_t launch_form(const NibbleAttention& a, const Cache& cache, const Tiles& tiles, bool appends,
                        const Target& target) {
  using Form = BlockForm<kType, kHeadDim, kRows>;
  static_assert(Form::shared_bytes(2 * Form::kLeastStages) <= kMaxSharedBytes);
  const int64_t blocks = tiles.total(a) * a.splits;
  int room = 0;
  NIBBLE_TRY(find_shared_bytes(target, room));
  const int stages = Form::count_stages(a, cache, room), shared_bytes = Form::shared_bytes(stages * cache.parts());
  // Many blocks of one tile each mostly wait, so one more of them at once is worth the registers that each then lacks.
  constexpr int kManyBlocks = 512;
  constexpr int kCrowded = Form::kBlocks + (Form::kDecodes && kHeadDim == 64 && kType != NIBBLE_F32);
  const auto start = [&](auto resident) {
    return launch<attention_kernel<Form, decltype(resident)::value>>(target, blocks, Form::kThreads, shared_bytes, a,
                                                                     cache, tiles, stages, appends);
  };
  NIBBLE_TRY(stages == 1 && blocks >= kManyBlocks ? start(std::integral_constant<int, kCrowded>{})
                                                  : start(std::integral_constant<int, Form::kBlocks>{}));
  return a.splits == 1 ? cudaSuccess : launch_merge(a, tiles, Form::kTileKeys, target);
}

template <int kType, int kHeadDim>
cudaError_t launch_head(const NibbleAttention& a, const Cache& cache, const Tiles& tiles, bool appends,
                        const Target& target) {
  if constexpr (kHeadDim * bytes_of(kType) <= NIBBLE_TALL_TILE_BYTES) {
    if (tiles.rows == 64) return launch_form<kType, kHeadDim, 64>(a, cache, tiles, appends, target);
  }
  return launch_form<kType, kHeadDim, 16>(a, cache, tiles, appends, target);
}

inline Tiles tiles_of(const NibbleAttention& a, Scope scope) {
  return {a, scope, a.tile_rows == NIBBLE_HOPPER_TILE ? rows_on_hopper(a) : a.tile_rows};
}

inline cudaError_t attend(const NibbleAttention& a, const Cache& cache, Scope scope, bool appends,
                          const Target& target) {
  const Tiles tiles = tiles_of(a, scope);
  if (a.tile_rows == NIBBLE_HOPPER_TILE) return attend_on_hopper(a, cache, tiles, target);
  return with_type(a.type, [&](auto type) {
    return with_head(a.head_dim, [&](auto head) {
      return launch_head<decltype(type)::value, decltype(head)::value>(a, cache, tiles, appends, target);
    });
  });
}

inline cudaError_t attend_paged(const NibbleAttention& a, const Target& target) {
  const Cache cache = Cache::paged(a);
  NibbleAttention singles = a;
  singles.tile_rows = 16, singles.splits = a.single_splits, singles.split_keys = a.single_split_keys;
  if (a.pages.packed_decode) return attend(singles, cache, Scope::kSingles, true, target);
  NIBBLE_TRY(launch_paged_fill(a, cache, tiles_of(a, Scope::kListed), target));
  if (singles.splits > 0) NIBBLE_TRY(attend(singles, cache, Scope::kSingles, false, target));
  return attend(a, cache, Scope::kListed, false, target);
}

}  // namespace attending

cudaError_t launch_attention(const NibbleAttention& a, const Target& target) {
  using namespace attending;
  if (a.pages.table) return attend_paged(a, target);
  const Cache past(a, a.past_key, a.past_value, a.past_capacity),
      present(a, a.present_key, a.present_value, a.capacity);
  const bool in_place = past.keys == present.keys && past.values == present.values;
  const bool appends = in_place && a.tokens == 1 && a.tile_rows == 16;
  if (a.window_cache && !(appends && a.capacity >= 2 * a.window)) {
    // A step may read rows that it evicts.
    const int rows = a.capacity + a.tokens;
    const int64_t bytes = int64_t{a.batch} * a.kv_heads * rows * a.head_dim * bytes_of(a.type);
    const Cache staged(a, a.staged, static_cast<char*>(a.staged) + (present.has_keys_only() ? 0 : bytes), rows);
    NIBBLE_TRY(launch_fill(a, Fill::kStage, past, staged, target));
    NIBBLE_TRY(attend(a, staged, Scope::kAll, false, target));
    return launch_fill(a, Fill::kEvict, staged, present, target);
  }
  if (!appends) NIBBLE_TRY(launch_fill(a, in_place ? Fill::kAppend : Fill::kExtend, past, present, target));
  return attend(a, present, Scope::kAll, appends, target);
}

}  // namespace nibble

NIBBLE_ENTRY(attention, NibbleAttention, "attending")
