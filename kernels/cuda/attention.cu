// Attention's kernels, and the order in which they are launched.
#include "attention_block.cuh"
#include "hopper_attention.cuh"

namespace nibble {
namespace attending {

struct Launch {
  NibbleAttention a;
  Cache cache;
  Tiles tiles;
  int stages;
  bool appends;

  // Calls `fix(field, value)` for what most paged decode steps have in common. Much of such a step's time goes into
  // fetching instructions, and a jump over those for another case is a miss; so small heads have a kernel without them.
  template <class Fix>
  __host__ __device__ __forceinline__ void for_usual(int head_dim, Fix fix) {
    fix(appends, true), fix(tiles.scope, Scope::kSingles), fix(a.pages.packed_decode, 1), fix(a.window_cache, 0);
    fix(a.is_aligned, 1), fix(a.head_dim, head_dim), fix(a.value_dim, head_dim);
    fix(a.rotary_offset, 0), fix(a.softcap, 0), fix(cache.pools, 2);
    if (head_dim > 64) return;  // Models with larger heads often have a gate or norms.
    fix(a.gate, nullptr), fix(a.interleaved, 0), fix(a.rotary_size, head_dim);
    fix(a.query_gain, nullptr), fix(a.key_gain, nullptr), fix(a.value_gain, nullptr);
  }
};

template <class Form, int kBlocks, bool kIsUsual>
__global__ void __launch_bounds__(Form::kThreads, kBlocks) attention_kernel(const __grid_constant__ Launch given) {
  std::conditional_t<kIsUsual, Launch, const Launch&> own = given;
  if constexpr (kIsUsual) own.for_usual(Form::kHeadDim, [](auto& field, auto value) { field = value; });
  if (own.tiles.scope == Scope::kListed) follow_previous();
  const BlockAttention<Form> block(own.a, own.cache, own.tiles, own.appends);
  block.is_idle() ? follow_previous() : block.run(own.stages);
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
  constexpr bool kHasUsual = Form::kDecodes && kHeadDim <= 128 && kType != NIBBLE_F32;
  Launch own{a, cache, tiles, stages, appends};
  bool is_usual = true;
  own.for_usual(kHeadDim, [&](auto field, auto value) { is_usual &= field == value; });
  const auto start = [&](auto resident) {
    constexpr int kResident = decltype(resident)::value, kThreads = Form::kThreads;
    return is_usual ? launch<attention_kernel<Form, kResident, kHasUsual>>(target, blocks, kThreads, shared_bytes, own)
                    : launch<attention_kernel<Form, kResident, false>>(target, blocks, kThreads, shared_bytes, own);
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
  // Cache numbers the rows in 32 bits. So many would take at least 64 GB.
  const int64_t most_rows = std::max(a.past_capacity, a.capacity + (a.window_cache ? a.tokens : 0));
  if (most_rows * a.batch * a.kv_heads > UINT32_MAX) return cudaErrorInvalidValue;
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
