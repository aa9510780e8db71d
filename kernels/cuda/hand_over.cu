// Sends a few tokens to the host's experts, and takes their answers back.
#include "decoder.cuh"
#include "nibble_host.h"
#include "system.cuh"
#include "vec.cuh"

namespace nibble {
namespace handing_over {

constexpr int kSendThreads = 512, kCollectThreads = 128;
constexpr int kCollectColumns = kCollectThreads * 4;

__device__ __forceinline__ int place_of(const NibbleRoutes& routes, int route) {
  return load(routes.places + load(routes.experts_of_routes + route));
}

// Says whether any of this thread's routes is the host's. The last threads come first, as the first have the input.
__device__ __forceinline__ bool send_places(const NibbleHandOver& hand_over) {
  const NibbleRoutes& routes = hand_over.routes;
  bool is_needed = false;
  for (int route = kSendThreads - 1 - threadIdx.x; route < routes.tokens * routes.top_k; route += kSendThreads) {
    const int place = place_of(routes, route);
    store(hand_over.places_of_routes + route, place);
    is_needed |= place < routes.host_places;
  }
  return is_needed;
}

// As 16-bit elements, whatever its type.
__device__ __forceinline__ void send_input(const NibbleHandOver& hand_over) {
  const int64_t length = int64_t{hand_over.routes.tokens} * hand_over.row_bytes / 2;
  for (int64_t first = threadIdx.x * kVecSize; first < length; first += kSendThreads * kVecSize) {
    const int count = vec_count(length - first);
    put(hand_over.sent_input, NIBBLE_F16, first, fetch(hand_over.input, NIBBLE_F16, first, count), count);
  }
}

__device__ __forceinline__ void ask(const NibbleHandOver& hand_over, uint32_t hand_overs) {
  static_assert(offsetof(NibbleMailbox, is_asking) == 0 && offsetof(NibbleMailbox, hand_overs) == 4);
  store(&hand_over.mailbox->layer, hand_over.layer);
  store(&hand_over.mailbox->tokens, hand_over.routes.tokens);
  store(&hand_over.mailbox->is_activating, uint32_t{1});
  fence_for_host();
  // Both in one write, which saves a second fence.
  signal_host(reinterpret_cast<uint64_t*>(hand_over.mailbox), uint64_t{hand_overs} << 32 | 1);
}

// One block, so that a barrier tells when the request is whole. The input goes before anyone knows if it is needed.
__global__ void __launch_bounds__(kSendThreads) hand_over_kernel(const __grid_constant__ NibbleHandOver hand_over) {
  int& is_needed = shared<int>(0);
  if (threadIdx.x == 0) is_needed = false;
  __syncthreads();
  follow_previous();
  const uint32_t before = threadIdx.x == 0 ? load(hand_over.hand_overs) : 0;
  if (send_places(hand_over)) is_needed = true;
  send_input(hand_over);
  __syncthreads();
  if (threadIdx.x != 0) return;
  is_needed ? ask(hand_over, before + 1) : signal_host(&hand_over.mailbox->hand_overs, before + 1);
  store(hand_over.hand_overs, before + 1);
}

__host__ __device__ inline int blocks_per_route(const NibbleCollect& collect) {
  return ceil_div(collect.width, kCollectColumns);
}

__global__ void __launch_bounds__(kCollectThreads) collect_kernel(const __grid_constant__ NibbleCollect collect) {
  const int route = blockIdx.x / blocks_per_route(collect);
  const int column = blockIdx.x % blocks_per_route(collect) * kCollectColumns + threadIdx.x * 4;
  follow_previous();
  const int64_t row = load(collect.routes.rows_of_routes + route);
  if (column >= collect.width || place_of(collect.routes, route) >= collect.routes.host_places) return;
  const float* const answer = collect.answers + int64_t{route} * collect.width;
  store(reinterpret_cast<float4*>(collect.output + row * collect.stride + column),
        load_fresh(reinterpret_cast<const float4*>(answer + column)));
}

}  // namespace handing_over

cudaError_t launch_hand_over(const NibbleHandOver& hand_over, const Target& target) {
  using namespace handing_over;
  return launch<hand_over_kernel>(target, 1, kSendThreads, sizeof(int), hand_over);
}

cudaError_t launch_collect(const NibbleCollect& collect, const Target& target) {
  using namespace handing_over;
  NIBBLE_TRY(wait_until_cleared(target, collect.flag));
  const int64_t routes = int64_t{collect.routes.tokens} * collect.routes.top_k;
  return launch<collect_kernel>(target, routes * blocks_per_route(collect), kCollectThreads, 0, collect);
}

}  // namespace nibble

NIBBLE_ENTRY(hand_over, NibbleHandOver, "handing tokens over to the host's experts")
NIBBLE_ENTRY(collect, NibbleCollect,
             "waiting for the host's experts, which takes the driver's stream memory operations")
