// Which queries a block takes. The host knows only shapes, so in a paged step the GPU lists the tiles itself.
#pragma once

#include <algorithm>

#include "attention_heads.cuh"

namespace nibble::attending {

// The sequences that a launch attends for.
enum class Scope {
  kAll,      // of a step that is not paged
  kSingles,  // the paged ones of one token
  kListed,   // the other paged ones
};

// A launch's tiles of queries, for one key head.
struct Tiles {
  Tiles(const NibbleAttention& a, Scope scope, int rows)
      : group(a),
        scope(scope),
        rows(rows),
        count(ceil_div((scope == Scope::kSingles ? 1 : a.tokens) * group.size, rows) +
              (scope == Scope::kListed ? std::min(a.batch, a.tokens) - 1 : 0)),
        splits(a.splits),
        kv_heads(a.kv_heads),
        // One token's tiles read the same keys, so they run together.
        neighbours(scope == Scope::kSingles ? count : a.kv_heads * (scope == Scope::kAll ? a.batch : 1)) {}

  // For all key heads.
  __host__ __device__ int64_t total(const NibbleAttention& a) const {
    return int64_t{count} * a.kv_heads * (scope == Scope::kListed ? 1 : a.batch);
  }

  Group group;
  Scope scope;
  int rows;
  int count;  // of each sequence, or the most that the list can have
  Divisor splits, kv_heads;
  Divisor neighbours;  // in the order of the blocks: the tiles of one head, or the heads of one tile
};

struct QueryTile {
  Sequence sequence;
  int kv_head, first_row;
  unsigned end;  // of the launch's tiles that may have queries
};

// The sequence, with no tokens if it is outside a scope that is not the list.
__device__ __forceinline__ Sequence find_in(const NibbleAttention& a, Scope scope, int index) {
  if (scope == Scope::kAll) return find_sequence(a, index);
  const Sequence sequence = find_packed(a, index);
  const int fresh = sequence.fresh == 1, past = fresh ? sequence.past : 0;
  // Such a step has no other launch to zero its padding.
  if (a.pages.packed_decode) return {index, index, 1, past, past, fresh};
  return {index, sequence.first, fresh, past, past, fresh};
}

// An entry of the list has two vectors.
__device__ __forceinline__ uint4* entry_at(const NibbleAttention& a, int index) {
  static_assert(NIBBLE_LISTED_TILE_BYTES == 2 * sizeof(uint4));
  return static_cast<uint4*>(a.staged) + 2 * int64_t{index};
}

// Later tiles of a sequence have more keys, so they start first. The list is the previous launch's.
__device__ __forceinline__ QueryTile find_tile(const NibbleAttention& a, const Tiles& tiles, unsigned index) {
  const int outer = tiles.neighbours.quotient(index), inner = tiles.neighbours.rest(index);
  if (tiles.scope == Scope::kListed) {
    const uint4* const entry = entry_at(a, outer);
    const uint4 own = load(entry), place = load(entry + 1);
    const int sequence = own.x, first = own.y, past = own.z, fresh = own.w;
    return {{sequence, first, fresh, past, past, fresh}, inner, static_cast<int>(place.x), place.y * a.kv_heads};
  }
  const bool is_single = tiles.scope == Scope::kSingles;
  const int head = is_single ? outer : inner, tile = is_single ? inner : outer;
  const int sequence = tiles.kv_heads.quotient(head);
  // Which entries it needs follows from the length. This way they come from memory together with that.
  if (is_single && threadIdx.x * 32 < a.pages.table_width) {
    prefetch(a.pages.table + int64_t{sequence} * a.pages.table_width + threadIdx.x * 32);
  }
  return {find_in(a, tiles.scope, sequence), tiles.kv_heads.rest(head), (tiles.count - 1 - tile) * tiles.rows,
          static_cast<unsigned>(tiles.total(a))};
}

// A whole block of kThreads calls it, with a word of shared memory for each. Entries past the last have no tokens.
template <int kThreads>
__device__ __forceinline__ void list_tiles(const NibbleAttention& a, const Tiles& tiles) {
  const auto count_of = [&](const Sequence& sequence) {
    return sequence.fresh == 1 && a.single_splits > 0 ? 0 : ceil_div(sequence.fresh * tiles.group.size, tiles.rows);
  };
  const int thread = threadIdx.x, share = ceil_div(a.batch, kThreads);
  const int first = thread * share, end = min(first + share, a.batch);
  // Only sequences that overlap reach the bound.
  int own = 0;
#pragma unroll 4
  for (int index = first; index < end; ++index) own = min(own + count_of(find_packed(a, index)), tiles.count);
  shared<int>(4 * thread) = own;
  __syncthreads();
  int at = 0, total = 0;
#pragma unroll 8
  for (int other = 0; other < kThreads; ++other) {
    if (other == thread) at = total;
    total = min(total + shared<int>(4 * other), tiles.count);
  }
  follow_previous();
  const auto write = [&](int to, const Sequence& sequence, int first_row) {
    const auto word = [](int value) { return static_cast<uint32_t>(value); };
    store(entry_at(a, to),
          uint4{word(sequence.index), word(sequence.first), word(sequence.past), word(sequence.fresh)});
    store(entry_at(a, to) + 1, uint4{word(first_row), word(total), 0, 0});
  };
#pragma unroll 1
  for (int index = first; own > 0 && index < end; ++index) {
    const Sequence sequence = find_packed(a, index);
#pragma unroll 1
    for (int tile = count_of(sequence) - 1; tile >= 0 && at < total; --tile) write(at++, sequence, tile * tiles.rows);
  }
#pragma unroll 1
  for (int to = total + thread; to < tiles.count; to += kThreads) write(to, {}, 0);
}

// Writes a paged step's keys and values, and zeros for its padding's output; and lists `tiles`.
cudaError_t launch_paged_fill(const NibbleAttention& a, const Cache& cache, const Tiles& tiles, const Target& target);

}  // namespace nibble::attending
