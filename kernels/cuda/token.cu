// One token's mixture. A block takes a slice of one expert through both of its layers, and a second launch adds up the
// slices. Small experts so spend one wait for the memory, and one launch, less than two GEMMs do.
#include "entry.cuh"
#include "token_slice.cuh"
#include "top_k.cuh"

namespace nibble {
namespace {

constexpr int kWarps = 16, kStages = 3;
// One more warp routes.
constexpr int kThreads = 32 * kWarps + 32;

enum Barrier { kHasExpert = 1, kHasSums };

__device__ __forceinline__ void arrive(Barrier barrier) {
  __threadfence_block();
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

__device__ __forceinline__ void await(Barrier barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

__host__ __device__ int slices_of(const NibbleMlp& mlp) { return mlp.input ? mlp.fc2.depth / NIBBLE_SLICE : 0; }
__host__ __device__ int routed_slices(const NibbleToken& token) {
  return token.choice.top_k * slices_of(token.mlps[0]);
}

// The others need the expert at once, but its weight only for FC2.
template <int kPerLane, class Shared>
__device__ __forceinline__ void route_rank(const NibbleToken& token, int own_rank, Shared& shared) {
  const NibbleChoice& choice = token.choice;
  if (own_rank >= choice.top_k - choice.shared) arrive(kHasExpert);
  const auto found = [&](int rank, int expert) {
    if (rank == own_rank) shared.expert = expert, arrive(kHasExpert);
  };
  const auto weighed = [&](int rank, int, float weight) {
    if (rank == own_rank) shared.weight = weight;
  };
  const bool is_weighed = own_rank == choice.top_k && token.second_logit;
  shared.weight = is_weighed ? sigmoid(to_float(load_bits(token.second_logit, choice.type, 0), choice.type)) : 1;
  __syncwarp();
  if (own_rank < choice.top_k) choose_experts<kPerLane>(choice, 0, weighed, found);
  __syncwarp();
  arrive(kHasSums);
}

template <class T, Code kCode, int kPerLane>
__device__ __forceinline__ void run_slice(const NibbleToken& token) {
  using Slice = TokenSlice<T, kCode, kWarps, kStages>;
  extern __shared__ __align__(128) char token_shared[];
  auto& shared = *reinterpret_cast<typename Slice::Shared*>(token_shared);
  const NibbleChoice& choice = token.choice;
  const int slices = slices_of(token.mlps[0]), rank = min(blockIdx.x / slices, choice.top_k);
  const int first_shared = choice.top_k - choice.shared;
  if (threadIdx.x >= 32 * kWarps) {
    // A layer's weights have pushed these out of the cache since their last use.
    if (const int first = threadIdx.x % 32 * 32; choice.score_biases && first < choice.experts) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(choice.score_biases + first));
    }
    follow_previous();
    return route_rank<kPerLane>(token, rank, shared);
  }

  const NibbleMlp& mlp = token.mlps[rank == choice.top_k];
  Slice slice(mlp, blockIdx.x - rank * slices, shared);
  const auto await_input = [&] {
    follow_previous();
#pragma unroll 1
    for (int i = threadIdx.x; i < token.width / 8; i += 32 * kWarps) {
      shared.input[i] = __ldcg(static_cast<const uint4*>(mlp.input) + i);
    }
    await(kHasExpert);
  };
  // An expert that is not chosen loads its first weights while the previous launch ends.
  int expert = rank == choice.top_k ? 0 : choice.experts + rank - first_shared;
  if (rank < first_shared) await_input(), expert = shared.expert;
  slice.start(expert);
  if (rank >= first_shared) await_input();
  slice.expand();
  await(kHasSums);
  slice.contract(token.parts + int64_t{blockIdx.x} * token.width);
}

template <class T, Code kFirst, Code kSecond, int kPerLane>
__global__ void __launch_bounds__(kThreads) slice_kernel(const __grid_constant__ NibbleToken token) {
  if (kFirst != kSecond && blockIdx.x >= routed_slices(token)) return run_slice<T, kSecond, kPerLane>(token);
  run_slice<T, kFirst, kPerLane>(token);
}

constexpr int kSumWarps = 8, kSumColumns = 32;
// Shared memory that goes unused. It keeps the blocks from crowding into the few multiprocessors that have no slice.
constexpr int kSumRoom = 100 << 10;

// Eight lanes read a slice's columns, so a block has 32 slices in flight for each load.
template <class T>
__global__ void __launch_bounds__(32 * kSumWarps) sum_kernel(const __grid_constant__ NibbleToken token) {
  constexpr int kBatch = 4, kRowsPerLoad = 4 * kSumWarps;
  __shared__ float totals[kSumWarps][kSumColumns];
  const int per_mlp = token.width / kSumColumns, mlp = blockIdx.x >= per_mlp;
  const int first_column = (blockIdx.x - mlp * per_mlp) * kSumColumns, lane = threadIdx.x % 32;
  const bool adds_second = mlp || !token.mlps[1].output;
  const int begin = mlp ? routed_slices(token) : 0, end = routed_slices(token) + adds_second * slices_of(token.mlps[1]);
  const float* columns = token.parts + first_column + lane % 8 * 4;
  // Not sooner: the next GEMM's blocks would crowd into the multiprocessors that have no slice.
  follow_previous();
  float sums[4] = {};
  for (int first = begin + threadIdx.x / 8; first < end; first += kBatch * kRowsPerLoad) {
    float4 parts[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int row = first + i * kRowsPerLoad;
      if (row < end) parts[i] = __ldcg(reinterpret_cast<const float4*>(columns + int64_t{row} * token.width));
    }
#pragma unroll
    for (const float4& part : parts) sums[0] += part.x, sums[1] += part.y, sums[2] += part.z, sums[3] += part.w;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    for (const int distance : {8, 16}) sums[i] += __shfl_xor_sync(kAllLanes, sums[i], distance);
    if (lane < 8) totals[threadIdx.x / 32][4 * lane + i] = sums[i];
  }
  __syncthreads();
  if (threadIdx.x >= kSumColumns) return;
  float total = 0;
#pragma unroll
  for (const auto& row : totals) total += row[lane];
  static_cast<T*>(token.mlps[mlp].output)[first_column + lane] = static_cast<T>(total);
}

template <class T, Code kFirst, Code kSecond, int kPerLane>
cudaError_t launch_slices(const NibbleToken& token, const Target& target) {
  const int bytes = sizeof(typename TokenSlice<T, kSecond, kWarps, kStages>::Shared) + token.width * sizeof(T);
  const int blocks = routed_slices(token) + slices_of(token.mlps[1]);
  NIBBLE_TRY((launch<slice_kernel<T, kFirst, kSecond, kPerLane>>(target, blocks, kThreads, bytes, token)));
  const int sums = (token.mlps[1].output ? 2 : 1) * token.width / kSumColumns;
  return launch<sum_kernel<T>>(target, sums, 32 * kSumWarps, kSumRoom, token);
}

template <class T, Code kFirst, Code kSecond>
cudaError_t launch_as(const NibbleToken& token, const Target& target) {
  const int experts = token.choice.experts;
  if (experts <= 4 * 32) return launch_slices<T, kFirst, kSecond, 4>(token, target);
  if (experts <= 8 * 32) return launch_slices<T, kFirst, kSecond, 8>(token, target);
  if (experts <= 16 * 32) return launch_slices<T, kFirst, kSecond, 16>(token, target);
  return launch_slices<T, kFirst, kSecond, NIBBLE_LONE_TOKEN_EXPERTS / 32>(token, target);
}

template <class T>
cudaError_t launch_as(const NibbleToken& token, const Target& target) {
  if (token.mlps[0].bits == 8) return launch_as<T, Code::kInt8, Code::kInt8>(token, target);
  if (token.mlps[1].bits == 8) return launch_as<T, Code::kInt4, Code::kInt8>(token, target);
  return launch_as<T, Code::kInt4, Code::kInt4>(token, target);
}

}  // namespace

cudaError_t launch_lone_token(const NibbleToken& token, const Target& target) {
  return token.choice.type == NIBBLE_F16 ? launch_as<__half>(token, target) : launch_as<__nv_bfloat16>(token, target);
}

}  // namespace nibble

NIBBLE_ENTRY(lone_token, NibbleToken, "running a token's experts")
