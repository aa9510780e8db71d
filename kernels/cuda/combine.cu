// Sums each token's expert outputs, weighted, in the order of their ranks.
#include "steps.cuh"
#include "top_k.cuh"

namespace nibble {
namespace {

constexpr int kThreads = 128;
constexpr int kBlockColumns = kThreads * 4;
// Experts whose rows are in flight at once.
constexpr int kBatch = 8;

struct Term {
  int row;
  float weight;
};

// All that this reads is older than the previous launch.
template <int kPerLane>
__device__ __forceinline__ void find_terms(const NibbleCombine& combine, int token, Term* terms) {
  const int first = token * combine.choice.top_k;
  if (combine.weights) {
    const int route = first + threadIdx.x;
    if (threadIdx.x >= combine.choice.top_k) return;
    terms[threadIdx.x] = {__ldcg(combine.rows_of_routes + route), __ldcg(combine.weights + route)};
  } else if (threadIdx.x < 32) {
    const auto emit = [&](int rank, int, float weight) { terms[rank] = {first + rank, weight}; };
    choose_experts<kPerLane>(combine.choice, token, emit);
  }
}

template <class T, int kPerLane>
__global__ void __launch_bounds__(kThreads, 8) combine_kernel(const __grid_constant__ NibbleCombine combine) {
  __shared__ Term terms[kMaxRanks];
  const int blocks_per_token = ceil_div(combine.width, kBlockColumns), top_k = combine.choice.top_k;
  const int token = blockIdx.x / blocks_per_token;
  const int column = blockIdx.x % blocks_per_token * kBlockColumns + threadIdx.x * 4;
  release_next();  // FC2 writes only the layer's scratch.
  find_terms<kPerLane>(combine, token, terms);
  __syncthreads();
  follow_previous();
  if (column >= combine.width) return;

  float sums[4] = {};
  for (int first = 0; first < top_k; first += kBatch) {
    float4 values[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i >= top_k) break;
      const float* row = combine.input + int64_t{terms[first + i].row} * combine.input_stride;
      // Read once, so it should not push the rows that are yet to be read out of the L2 cache.
      values[i] = __ldcs(reinterpret_cast<const float4*>(row + column));
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      if (first + i >= top_k) break;
      const float weight = terms[first + i].weight;
      sums[0] += weight * values[i].x, sums[1] += weight * values[i].y;
      sums[2] += weight * values[i].z, sums[3] += weight * values[i].w;
    }
  }
  store_floats(static_cast<T*>(combine.output) + int64_t{token} * combine.width + column, sums, combine.width - column);
}

template <class T>
cudaError_t launch_as(const NibbleCombine& combine, const Target& target) {
  const int64_t blocks = int64_t{combine.choice.tokens} * ceil_div(combine.width, kBlockColumns);
  const int experts = combine.weights ? 0 : combine.choice.experts;
  if (experts <= 4 * 32) return launch<combine_kernel<T, 4>>(target, blocks, kThreads, 0, combine);
  if (experts <= 8 * 32) return launch<combine_kernel<T, 8>>(target, blocks, kThreads, 0, combine);
  if (experts <= 16 * 32) return launch<combine_kernel<T, 16>>(target, blocks, kThreads, 0, combine);
  return launch<combine_kernel<T, NIBBLE_LONE_TOKEN_EXPERTS / 32>>(target, blocks, kThreads, 0, combine);
}

}  // namespace

cudaError_t launch_combine(const NibbleCombine& combine, const Target& target) {
  if (combine.choice.type == NIBBLE_F32) return launch_as<float>(combine, target);
  return combine.choice.type == NIBBLE_F16 ? launch_as<__half>(combine, target)
                                           : launch_as<__nv_bfloat16>(combine, target);
}

}  // namespace nibble
