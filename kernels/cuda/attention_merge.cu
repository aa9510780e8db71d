// Merges the results of a context's splits. Several threads take a vector of the output, and each of them a batch of
// its splits. A split that is left out changes no bit, so the result does not depend on how many follow the context.
#include <algorithm>

#include "attention_softmax.cuh"

namespace nibble::attending {

constexpr int kMergeThreads = 128;
// A thread takes two neighbouring splits, and the two that come 2 * kMostMergers later.
constexpr int kMostMergers = 16, kMergeBatch = 4;
static_assert(NIBBLE_MAX_SPLITS <= kMostMergers * kMergeBatch);

// A vector of the output.
struct Merged {
  int query, column;
  int splits;  // that have a result for it
  bool is_written;
  int64_t output_at, gates_at;
};

// How a launch shares them out.
struct Merging {
  int vecs;
  int tile_keys;
  Divisor head_vecs, heads;
  Divisor mergers, block_vecs;  // the threads of a vector, and the vectors of a block

  // Shared memory has each vector's `Merged`, and then each thread's `Partial`. An odd stride spreads those over the
  // banks.
  __host__ __device__ int slot_of(int vec, int merger) const {
    return block_vecs.size * sizeof(Merged) + (vec * (mergers.size | 1) + merger) * 48;
  }
};

// `vec` counts through the queries of the partial results.
__device__ __forceinline__ Merged find_merged(const NibbleAttention& a, const Tiles& tiles, const Merging& merging,
                                              int vec) {
  if (vec >= merging.vecs) return {};
  const int query = merging.head_vecs.quotient(vec), column = merging.head_vecs.rest(vec) * kVecSize;
  const int place = merging.heads.quotient(query), head = merging.heads.rest(query);
  const bool is_single = tiles.scope == Scope::kSingles, is_listed = tiles.scope == Scope::kListed;
  const Sequence sequence =
      is_listed ? find_owner(a, place) : find_in(a, tiles.scope, is_single ? place : place / a.tokens);
  if (sequence.fresh == 0 || (is_listed && sequence.fresh == 1 && a.single_splits > 0)) return {};
  const int token = is_single ? 0 : place - sequence.first, all_tokens = sequence.first + token;
  const int first_row = (token * tiles.group.size + tiles.group.rest(head)) & -tiles.rows;
  const Visible context = visible_to_tile(a, tiles.group, sequence, first_row, tiles.rows);
  const int splits = ceil_div(context.end - context.first, keys_per_split(a, context, merging.tile_keys));
  if (splits <= 1) return {};
  return {query,
          column,
          token < sequence.fresh ? splits : 0,
          true,
          output_of(a, all_tokens, head) + column,
          gates_of(a, all_tokens, head) + column};
}

__device__ __forceinline__ Partial merge_batch(const NibbleAttention& a, const Merged& merged, int merger) {
  const auto split = [&](int i) { return 2 * (merger + i / 2 * kMostMergers) + i % 2; };
  uint4 sums[kMergeBatch][2];
  float2 rests[kMergeBatch];
#pragma unroll
  for (int i = 0; i < kMergeBatch; ++i) {
    if (split(i) >= merged.splits) break;
    const float* partial = partial_of(a, merged.query, split(i));
    const uint4* vec = reinterpret_cast<const uint4*>(partial + merged.column);
    sums[i][0] = load(vec), sums[i][1] = load(vec + 1);
    rests[i] = load(reinterpret_cast<const float2*>(partial + a.head_dim));
  }
  Partial whole;
#pragma unroll
  for (int i = 0; i < kMergeBatch; ++i) {
    if (split(i) >= merged.splits) break;
    whole.merge({sums[i][0], sums[i][1], rests[i]});
  }
  return whole;
}

// Neighbouring threads read neighbouring vectors, which makes whole lines. Then they change places, so that a vector's
// `mergers` are neighbours.
template <int kType>
__global__ void __launch_bounds__(kMergeThreads)
    merge_kernel(const __grid_constant__ NibbleAttention a, const __grid_constant__ Tiles tiles,
                 const __grid_constant__ Merging merging) {
  release_next();  // Only attention reads a cache early, and only after a layer.
  const int read_vec = merging.block_vecs.rest(threadIdx.x), merger = merging.block_vecs.quotient(threadIdx.x);
  const Merged read = find_merged(a, tiles, merging, blockIdx.x * merging.block_vecs.size + read_vec);
  if (merger == 0) shared<Merged>(read_vec * sizeof(Merged)) = read;
  __syncthreads();
  const int vec = merging.mergers.quotient(threadIdx.x), place = merging.mergers.rest(threadIdx.x);
  const Merged written = shared<Merged>(vec * sizeof(Merged));
  const bool writes = written.is_written && place == 0, is_gated = a.gate && writes && written.splits > 0;
  const int at = merging.slot_of(vec, place);
  // These keep the compiler from putting off all of the above until after the wait.
  if (2 * merger < read.splits) prefetch(a.output, kType, read.output_at);
  if (is_gated) prefetch(a.gate, kType, written.gates_at);
  follow_previous();

  const Vec gates = is_gated ? fetch_gates<kType>(a, written.gates_at) : Vec{};
  merge_batch(a, read, merger).keep(merging.slot_of(read_vec, merger));
  __syncthreads();
  Partial whole(shared<uint4>(at), shared<uint4>(at + 16), shared<float2>(at + 32));
#pragma unroll 1
  for (int distance = 1; distance < merging.mergers.size; distance *= 2) whole.merge(whole.of_lane(distance));
  if (writes) write_output<kType>(a, written.output_at, whole, gates);
}

cudaError_t launch_merge(const NibbleAttention& a, const Tiles& tiles, int tile_keys, const Target& target) {
  const int tokens = (tiles.scope == Scope::kListed ? 1 : a.batch) * (tiles.scope == Scope::kSingles ? 1 : a.tokens);
  const int vecs = tokens * a.heads * (a.value_dim / kVecSize);
  int mergers = 1;
  while (2 * mergers < a.splits && mergers < kMostMergers) mergers *= 2;
  const int block_vecs = kMergeThreads / mergers, blocks = ceil_div(vecs, block_vecs);
  const Merging merging{
      vecs, tile_keys, Divisor(a.value_dim / kVecSize), Divisor(a.heads), Divisor(mergers), Divisor(block_vecs)};
  // These blocks start while the splits run, and would all crowd onto the few idle multiprocessors. Asking for more
  // memory than they use spreads them, unless they are many.
  constexpr int kSpread = 6, kMany = 512;
  static_assert(kSpread * kMergeThreads * kMergeBatch * kVecSize * sizeof(float) <= kMaxSharedBytes);
  const int read_bytes = tiles.rows == 16 && blocks <= kMany ? block_vecs * a.splits * kVecSize * sizeof(float) : 0;
  const int shared_bytes = std::max(merging.slot_of(block_vecs, 0), kSpread * read_bytes);
  return with_type(a.type, [&](auto type) {
    return launch<merge_kernel<decltype(type)::value>>(target, blocks, kMergeThreads, shared_bytes, a, tiles, merging);
  });
}

}  // namespace nibble::attending
