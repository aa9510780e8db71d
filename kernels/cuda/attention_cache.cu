// Writes attention's caches. A thread takes a vector of a row.
#include "attention_heads.cuh"

namespace nibble::attending {

struct Filling {
  Cache from;
  Cache to;
  Fill fill;
  int rows;   // for each head
  int lanes;  // for each row
};

template <int kType>
__global__ void __launch_bounds__(kThreads)
    fill_kernel(const __grid_constant__ NibbleAttention a, const __grid_constant__ Filling filling) {
  follow_previous();
  const int block_rows = kThreads / filling.lanes, blocks_per_head = ceil_div(filling.rows, block_rows);
  const bool is_value = blockIdx.x % 2 != 0;
  const int cache_head = blockIdx.x / 2 / blocks_per_head, batch = cache_head / a.kv_heads;
  const int index = blockIdx.x / 2 % blocks_per_head * block_rows + threadIdx.x / filling.lanes;
  const int column = threadIdx.x % filling.lanes * kVecSize;
  const Sequence sequence = find_sequence(a, batch);
  const bool inside = index < filling.rows && column < a.head_dim;
  const int row = filling.fill == Fill::kAppend ? sequence.held + index : index, token = row - sequence.held;

  const bool is_new = filling.fill != Fill::kEvict && token >= 0 && token < sequence.fresh;
  const Head head = cached_head(a, sequence, batch, token, cache_head % a.kv_heads, is_value);
  Vec vec = prepare_vec<kType>(a, head, column, filling.lanes, inside && is_new);
  if (!inside || (filling.fill == Fill::kAppend && !is_new)) return;

  const bool evicts = filling.fill == Fill::kEvict;
  const int kept = evicts ? rows_held(a, sequence.past + sequence.fresh) : sequence.held;
  if (row < kept) {
    const int dropped = evicts ? sequence.held + sequence.fresh - kept : 0;
    const int64_t from_row = int64_t{cache_head} * filling.from.capacity + dropped + row;
    vec = fetch(is_value ? filling.from.values : filling.from.keys, kType, from_row * a.head_dim + column);
  }
  const int64_t to_row = int64_t{cache_head} * filling.to.capacity + row;
  put(is_value ? filling.to.values : filling.to.keys, kType, to_row * a.head_dim + column, vec);
}

cudaError_t launch_fill(const NibbleAttention& a, Fill fill, const Cache& from, const Cache& to, const Target& target) {
  const Filling filling{from, to, fill, fill == Fill::kAppend ? a.tokens : to.capacity, a.head_dim <= 64 ? 8 : 16};
  const int64_t blocks = int64_t{2} * a.batch * a.kv_heads * ceil_div(filling.rows, kThreads / filling.lanes);
  return with_type(a.type, [&](auto type) {
    return launch<fill_kernel<decltype(type)::value>>(target, blocks, kThreads, 0, a, filling);
  });
}

}  // namespace nibble::attending
