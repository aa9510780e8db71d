// Writes attention's caches. Neighbouring threads share out the vectors of a row.
#include "attention_loader.cuh"

namespace nibble::attending {

constexpr int kFillThreads = 128;

struct Filling {
  Cache from;
  Cache to;
  Fill fill;
  int rows;   // for each head
  int lanes;  // for each row
};

template <int kType, int kPairs>
__global__ void __launch_bounds__(kFillThreads)
    fill_kernel(const __grid_constant__ NibbleAttention a, const __grid_constant__ Filling filling) {
  const int block_rows = kFillThreads / filling.lanes, blocks_per_head = ceil_div(filling.rows, block_rows);
  const bool is_value = blockIdx.x % filling.to.parts() != 0;
  const int block = blockIdx.x / filling.to.parts(), cache_head = block / blocks_per_head,
            batch = cache_head / a.kv_heads;
  const int index = block % blocks_per_head * block_rows + threadIdx.x / filling.lanes;
  const Sequence sequence = find_sequence(a, batch);
  const int row = filling.fill == Fill::kAppend ? sequence.held + index : index, token = row - sequence.held;
  const bool evicts = filling.fill == Fill::kEvict, is_inside = index < filling.rows;
  const bool is_new = is_inside && !evicts && token >= 0 && token < sequence.fresh;
  const int kept = evicts ? rows_held(a, sequence.past + sequence.fresh) : sequence.held;
  const int dropped = evicts ? sequence.held + sequence.fresh - kept : 0;
  const int64_t from_row = int64_t{cache_head} * filling.from.capacity + dropped + row;
  const int64_t to_row = int64_t{cache_head} * filling.to.capacity + row;

  // An old row is a head that is neither normalized nor rotated.
  const Head old{is_value ? filling.from.values : filling.from.keys, from_row * a.head_dim, nullptr, 0, 0, 0};
  const Head head = is_new ? cached_head(a, sequence, batch, token, cache_head % a.kv_heads, is_value) : old;
  const bool is_read = is_new || (is_inside && row < kept);
  const bool is_written = is_read || (is_inside && (evicts || filling.fill == Fill::kExtend));
  void* const to = is_value ? filling.to.values : filling.to.keys;
  HeadLoader<kType, kPairs> loader(a, head, filling.lanes, is_read);
  follow_previous();
  loader.start(a);
  loader.finish(a, [&](int column, const Vec& vec) {
    if (is_written && column < a.head_dim) put(to, kType, to_row * a.head_dim + column, vec);
  });
}

cudaError_t launch_fill(const NibbleAttention& a, Fill fill, const Cache& from, const Cache& to, const Target& target) {
  static_assert(NIBBLE_MAX_HEAD_DIM <= 2 * 32 * kPairSize);
  const int rows = fill == Fill::kAppend ? a.tokens : to.capacity;
  int lanes = 4;
  while (lanes < 32 && lanes * kPairSize < a.head_dim) lanes *= 2;
  const Filling filling{from, to, fill, rows, lanes};
  const int64_t blocks = int64_t{filling.to.parts()} * a.batch * a.kv_heads * ceil_div(rows, kFillThreads / lanes);
  return with_type(a.type, [&](auto type) {
    constexpr int kType = decltype(type)::value;
    return a.head_dim <= 32 * kPairSize ? launch<fill_kernel<kType, 1>>(target, blocks, kFillThreads, 0, a, filling)
                                        : launch<fill_kernel<kType, 2>>(target, blocks, kFillThreads, 0, a, filling);
  });
}

}  // namespace nibble::attending
