// Writes attention's caches. Neighbouring threads share out the vectors of a row.
#include "attention_loader.cuh"
#include "attention_tiles.cuh"

namespace nibble::attending {

constexpr int kFillThreads = 128;

struct Filling {
  Cache from;
  Cache to;
  Fill fill;
  Tiles tiles;  // to list, with Fill::kPages
  int rows;     // for each head
  int lanes;    // for each row
};

// What becomes of one head's row.
struct Move {
  Head head;
  int64_t to;
  bool is_read, is_written;
  bool is_padding = false;  // of a paged step
};

__device__ __forceinline__ Move move_in_order(const NibbleAttention& a, const Filling& filling, int cache_head,
                                              int index, bool is_value) {
  const int batch = cache_head / a.kv_heads, kv_head = cache_head % a.kv_heads;
  const Sequence sequence = find_sequence(a, batch);
  const int row = filling.fill == Fill::kAppend ? sequence.held + index : index, token = row - sequence.held;
  const bool evicts = filling.fill == Fill::kEvict, is_inside = index < filling.rows;
  const bool is_new = is_inside && !evicts && token >= 0 && token < sequence.fresh;
  const int kept = evicts ? rows_held(a, sequence.past + sequence.fresh) : sequence.held;
  const int dropped = evicts ? sequence.held + sequence.fresh - kept : 0;
  // An old row is a head that is neither normalized nor rotated.
  const Cache& from = filling.from;
  const Head old{is_value ? from.values : from.keys, from.index_of(batch, kv_head, dropped + row), nullptr, 0, 0, 0};
  const bool is_read = is_new || (is_inside && row < kept);
  return {is_new ? cached_head(a, sequence, token, kv_head, is_value) : old, filling.to.index_of(batch, kv_head, row),
          is_read, is_read || (is_inside && (evicts || filling.fill == Fill::kExtend))};
}

__device__ __forceinline__ Move move_to_page(const NibbleAttention& a, const Cache& cache, int kv_head, int index,
                                             bool is_value) {
  const Sequence sequence = find_owner(a, index);
  if (sequence.fresh == 0) return {{}, 0, false, false, index < a.tokens};
  const int token = index - sequence.first;
  const int key = a.pages.slots ? load_early(a.pages.slots + index) : sequence.past + token;
  const int page = a.pages.slots ? cache.entry_of(key) : Cache::page_at(a, sequence.index, cache.entry_of(key));
  if (!cache.has(page)) return {};
  return {cached_head(a, sequence, token, kv_head, is_value), cache.index_of(page, kv_head, key), true, true};
}

template <int kType, int kPairs>
__global__ void __launch_bounds__(kFillThreads)
    fill_kernel(const __grid_constant__ NibbleAttention a, const __grid_constant__ Filling filling) {
  const bool is_paged = filling.fill == Fill::kPages;
  if (is_paged && blockIdx.x == 0) return list_tiles<kFillThreads>(a, filling.tiles);
  const int block_rows = kFillThreads / filling.lanes, blocks_per_head = ceil_div(filling.rows, block_rows);
  const bool is_value = blockIdx.x % filling.to.parts() != 0;
  const int block = (blockIdx.x - is_paged) / filling.to.parts(), head = block / blocks_per_head;
  const int index = block % blocks_per_head * block_rows + threadIdx.x / filling.lanes;
  const Move move =
      is_paged ? move_to_page(a, filling.to, head, index, is_value) : move_in_order(a, filling, head, index, is_value);
  void* const to = is_value ? filling.to.values : filling.to.keys;
  HeadLoader<kType, kPairs> loader(a, move.head, filling.lanes, move.is_read);
  follow_previous();
  loader.start(a);
  loader.finish(a, [&](int column, const Vec& vec) {
    if (move.is_written && column < a.head_dim) put(to, kType, move.to + column, vec);
  });
  if (!move.is_padding || is_value) return;
  const int64_t width = int64_t{filling.tiles.group.size} * a.value_dim, first = (index * a.kv_heads + head) * width;
#pragma unroll 1
  for (int64_t at = threadIdx.x % filling.lanes * kVecSize; at < width; at += filling.lanes * kVecSize) {
    put(a.output, kType, first + at, Vec{});
  }
}

inline cudaError_t launch_filling(const NibbleAttention& a, Filling filling, const Target& target) {
  static_assert(NIBBLE_MAX_HEAD_DIM <= 2 * 32 * kPairSize);
  const bool is_paged = filling.fill == Fill::kPages;
  filling.rows = is_paged || filling.fill == Fill::kAppend ? a.tokens : filling.to.rows;
  filling.lanes = 4;
  while (filling.lanes < 32 && filling.lanes * kPairSize < a.head_dim) filling.lanes *= 2;
  const int64_t heads = int64_t{filling.to.parts()} * (is_paged ? 1 : a.batch) * a.kv_heads;
  const int64_t blocks = heads * ceil_div(filling.rows, kFillThreads / filling.lanes) + is_paged;
  constexpr int kShared = kFillThreads * sizeof(int);
  return with_type(a.type, [&](auto type) {
    constexpr int kType = decltype(type)::value;
    return a.head_dim <= 32 * kPairSize
               ? launch<fill_kernel<kType, 1>>(target, blocks, kFillThreads, kShared, a, filling)
               : launch<fill_kernel<kType, 2>>(target, blocks, kFillThreads, kShared, a, filling);
  });
}

cudaError_t launch_fill(const NibbleAttention& a, Fill fill, const Cache& from, const Cache& to, const Target& target) {
  return launch_filling(a, {from, to, fill, Tiles(a, Scope::kAll, 16)}, target);
}

cudaError_t launch_paged_fill(const NibbleAttention& a, const Cache& cache, const Tiles& tiles, const Target& target) {
  return launch_filling(a, {cache, cache, Fill::kPages, tiles}, target);
}

}  // namespace nibble::attending
