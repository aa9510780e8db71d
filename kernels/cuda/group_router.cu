// Sigmoid routing by groups. A block takes a row, and each thread ranks its expert by counting those ahead of it.
#include "decoder.cuh"
#include "vec.cuh"

namespace nibble {
namespace group_routing {

constexpr int kMaxThreads = 512;

// An array of floats in shared memory.
struct Scores {
  int first;

  __device__ float& operator[](int index) const { return shared<float>((first + index) * sizeof(float)); }

  // How many of the `count` from `begin` on come before the one at `own`. A NaN never does.
  __device__ int ahead_of(int own, int begin, int count) const {
    const float bar = (*this)[own];
    int ahead = 0;
#pragma unroll 8
    for (int i = begin; i < begin + count; ++i) ahead += i < own ? (*this)[i] >= bar : (*this)[i] > bar;
    return ahead;
  }
};

// Makes NaN of the scores outside the best groups. None is NaN before.
__device__ __forceinline__ void drop_groups(const NibbleGroupRouter& router, const Scores& scores) {
  const int size = router.experts / router.groups;
  const Scores sorted{router.experts}, totals{2 * router.experts};
  for (int expert = threadIdx.x; expert < router.experts; expert += blockDim.x) {
    const int first = expert / size * size;
    sorted[first + scores.ahead_of(expert, first, size)] = scores[expert];
  }
  __syncthreads();
  for (int group = threadIdx.x; group < router.groups; group += blockDim.x) {
    float total = 0;
    for (int rank = 0; rank < router.group_top_k; ++rank) total += sorted[group * size + rank];
    totals[group] = fmaxf(total, -INFINITY);
  }
  __syncthreads();
  for (int expert = threadIdx.x; expert < router.experts; expert += blockDim.x) {
    if (totals.ahead_of(expert / size, 0, router.groups) >= router.top_groups) scores[expert] = NAN;
  }
  __syncthreads();
}

__global__ void __launch_bounds__(kMaxThreads) group_router_kernel(const __grid_constant__ NibbleGroupRouter router) {
  const int64_t row = int64_t{blockIdx.x} * router.experts;
  const Scores scores{0};
  int& has_nan = shared<int>((2 * router.experts + router.groups) * sizeof(float));
  const auto sigmoid = [&](int expert) {
    return 1 / (1 + expf(-load_float(router.logits, router.type, row + expert)));
  };
  if (threadIdx.x == 0) has_nan = false;
  __syncthreads();
  follow_previous();
  for (int expert = threadIdx.x; expert < router.experts; expert += blockDim.x) {
    const float score = scores[expert] = sigmoid(expert) + load(router.biases + expert);
    if (score != score) has_nan = true;
  }
  __syncthreads();
  if (router.top_groups < router.groups && !has_nan) drop_groups(router, scores);
  for (int expert = threadIdx.x; expert < router.experts; expert += blockDim.x) {
    const float logarithm = logf(fmaxf(sigmoid(expert), 1e-20f));
    const bool is_chosen =
        scores[expert] == scores[expert] && scores.ahead_of(expert, 0, router.experts) < router.top_k;
    const float result[kVecSize] = {has_nan ? NAN : is_chosen ? logarithm : router.sentinel};
    put(router.output, router.type, row + expert, narrow(result, router.type), 1);
  }
}

}  // namespace group_routing

cudaError_t launch_group_router(const NibbleGroupRouter& router, const Target& target) {
  using namespace group_routing;
  const int threads = router.experts < kMaxThreads ? ceil_div(router.experts, 32) * 32 : kMaxThreads;
  const int bytes = (2 * router.experts + router.groups + 1) * sizeof(float);
  return launch<group_router_kernel>(target, router.rows, threads, bytes, router);
}

}  // namespace nibble

NIBBLE_ENTRY(group_router, NibbleGroupRouter, "routing by groups")
