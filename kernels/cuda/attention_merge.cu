// Merges the results of a context's splits. Several threads take a vector of the output, and each of them a batch of
// its splits. A split that is left out changes no bit, so the result does not depend on how many follow the context.
#include <algorithm>

#include "attention_softmax.cuh"

namespace nibble::attending {

constexpr int kMergeThreads = 128;
// A thread takes two neighbouring splits, and the two that come 2 * kMostMergers later.
constexpr int kMostMergers = 16, kMergeBatch = 4;
static_assert(NIBBLE_MAX_SPLITS <= kMostMergers * kMergeBatch);

// Where a thread's `Partial` lies in shared memory. An odd stride spreads the vectors over the banks.
__host__ __device__ constexpr int slot_of(int vec, int merger, int mergers) {
  return (vec * (mergers | 1) + merger) * 48;
}

// A vector of the output.
struct Merged {
  int query, column;
  int splits;  // that have a result for it
  int64_t gates_at;
};

__device__ __forceinline__ Merged find_merged(const NibbleAttention& a, const Group& group, int vec, int tile_keys) {
  const int query = vec / (a.head_dim / kVecSize), column = vec * kVecSize - query * a.head_dim;
  const int all_tokens = query / a.heads, head = query % a.heads, token = all_tokens % a.tokens;
  if (all_tokens >= a.batch * a.tokens) return {};
  const Sequence sequence = find_sequence(a, all_tokens / a.tokens);
  const int first_row = (token * group.size + head % group.size) & -a.tile_rows;
  const Visible context = visible_to_tile(a, group, sequence, first_row, a.tile_rows);
  const int splits = ceil_div(context.end - context.first, keys_per_split(a, context, tile_keys));
  return {query, column, token < sequence.fresh ? splits : 0, gates_of(a, all_tokens, head) + column};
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
    merge_kernel(const __grid_constant__ NibbleAttention a, const __grid_constant__ Group group, int vecs, int mergers,
                 int tile_keys) {
  release_next();  // Only attention reads a cache early, and only after a layer.
  const int block_vecs = kMergeThreads / mergers, own_vec = threadIdx.x % block_vecs, merger = threadIdx.x / block_vecs;
  const int vec = blockIdx.x * block_vecs + threadIdx.x / mergers;
  const Merged read = find_merged(a, group, blockIdx.x * block_vecs + own_vec, tile_keys);
  const Merged written = find_merged(a, group, vec, tile_keys);
  const bool writes = vec < vecs && threadIdx.x % mergers == 0, is_gated = a.gate && writes && written.splits > 0;
  const int at = slot_of(threadIdx.x / mergers, threadIdx.x % mergers, mergers);
  // These keep the compiler from putting off all of the above until after the wait.
  if (2 * merger < read.splits) prefetch(a.output, kType, read.query * a.head_dim + read.column);
  if (is_gated) prefetch(a.gate, kType, written.gates_at);
  follow_previous();

  const Vec gates = is_gated ? fetch_gates<kType>(a, written.gates_at) : Vec{};
  merge_batch(a, read, merger).keep(slot_of(own_vec, merger, mergers));
  __syncthreads();
  Partial whole(shared<uint4>(at), shared<uint4>(at + 16), shared<float2>(at + 32));
#pragma unroll 1
  for (int distance = 1; distance < mergers; distance *= 2) whole.merge(whole.of_lane(distance));
  if (writes) write_output<kType>(a, vec * kVecSize, whole, gates);
}

cudaError_t launch_merge(const NibbleAttention& a, int tile_keys, const Target& target) {
  const int vecs = a.batch * a.tokens * a.heads * (a.head_dim / kVecSize);
  int mergers = 1;
  while (2 * mergers < a.splits && mergers < kMostMergers) mergers *= 2;
  const int block_vecs = kMergeThreads / mergers;
  // These blocks start while the splits run, and would all crowd onto the few idle multiprocessors. Asking for more
  // memory than they use spreads them.
  constexpr int kSpread = 6;
  static_assert(kSpread * kMergeThreads * kMergeBatch * kVecSize * sizeof(float) <= kMaxSharedBytes);
  const int read_bytes = a.tile_rows == 16 ? block_vecs * a.splits * kVecSize * sizeof(float) : 0;
  const int shared_bytes = std::max(slot_of(block_vecs, 0, mergers), kSpread * read_bytes);
  return with_type(a.type, [&](auto type) {
    return launch<merge_kernel<decltype(type)::value>>(target, ceil_div(vecs, block_vecs), kMergeThreads, shared_bytes,
                                                       a, Group(a), vecs, mergers, tile_keys);
  });
}

}  // namespace nibble::attending
