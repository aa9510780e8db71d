// Scores the experts by their recent routes, and decides whether two of them change places. One block does it.
#include "decoder.cuh"
#include "nibble_expert_cache.h"

namespace nibble {
namespace promoting {

constexpr int kThreads = 256, kWarps = kThreads / 32;
constexpr uint32_t kExpertBits = 4095;
// Shared memory has each warp's two choices, and then each expert's rows.
constexpr int kRowsAt = kWarps * sizeof(float2);

__device__ __forceinline__ int& rows_of(int expert) { return shared<int>(kRowsAt + expert * sizeof(int)); }

// An expert's tiles are consecutive. The thread of the first adds them up.
__device__ __forceinline__ void count_rows(const NibblePromote& promote) {
  const NibbleTile* tiles = promote.tiles.tiles;
  for (int first = threadIdx.x; first < promote.tiles.tile_slots; first += kThreads) {
    const int expert = load(&tiles[first].expert), before = first > 0 ? load(&tiles[first - 1].expert) : -1;
    int rows = load(&tiles[first].rows);
    if (rows == 0 || expert == before || expert >= promote.experts) continue;
    for (int slot = first + 1; rows % NIBBLE_TWIN_TILE_ROWS == 0 && slot < promote.tiles.tile_slots; ++slot) {
      const int more = load(&tiles[slot].rows);
      if (more == 0 || load(&tiles[slot].expert) != expert) break;
      rows += more;
    }
    rows_of(expert) = rows;
  }
}

// One more than a score's square root, with the expert in its lowest bits.
__device__ __forceinline__ float key_of(float score, int expert) {
  return __uint_as_float((__float_as_uint(1 + sqrtf(score)) & ~kExpertBits) | expert);
}

// Of the keys so far, `x` is the greatest that wants a place and `y` the least that could give one up.
__device__ __forceinline__ float2 better(float2 a, float2 b) { return {fmaxf(a.x, b.x), fminf(a.y, b.y)}; }

__device__ __forceinline__ float2 update_scores(const NibblePromote& promote) {
  float2 keys{0, INFINITY};
  for (int expert = threadIdx.x; expert < promote.experts; expert += kThreads) {
    const int rows = rows_of(expert);
    const bool is_on_host = load(promote.tiles.places + expert) < promote.tiles.host_places;
    const float score = load(promote.scores + expert) * promote.decay + rows, key = key_of(score, expert);
    store(promote.scores + expert, score);
    keys = better(keys, {is_on_host && rows > 0 ? key : 0, !is_on_host && rows == 0 ? key : INFINITY});
  }
  return keys;
}

__device__ __forceinline__ void decide(const NibblePromote& promote, float2 keys) {
  NibbleSwap swap{-1, -1};
  if (keys.x - keys.y > promote.margin) {
    int32_t* const wanted = promote.tiles.places + (__float_as_uint(keys.x) & kExpertBits);
    int32_t* const idle = promote.tiles.places + (__float_as_uint(keys.y) & kExpertBits);
    const int32_t on_host = load(wanted), on_device = load(idle);
    store(wanted, on_device), store(idle, on_host);
    swap = {on_host, on_device - promote.tiles.host_places};
  }
  store(&promote.swap->host, swap.host), store(&promote.swap->device, swap.device);
}

__global__ void __launch_bounds__(kThreads) promote_kernel(const __grid_constant__ NibblePromote promote) {
  for (int expert = threadIdx.x; expert < promote.experts; expert += kThreads) rows_of(expert) = 0;
  __syncthreads();
  follow_previous();
  count_rows(promote);
  __syncthreads();
  float2 keys = update_scores(promote);
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    keys = better(keys, {__shfl_xor_sync(kAllLanes, keys.x, distance), __shfl_xor_sync(kAllLanes, keys.y, distance)});
  }
  if (threadIdx.x % 32 == 0) shared<float2>(threadIdx.x / 32 * sizeof(float2)) = keys;
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (int warp = 1; warp < kWarps; ++warp) keys = better(keys, shared<float2>(warp * sizeof(float2)));
  decide(promote, keys);
}

}  // namespace promoting

cudaError_t launch_promote(const NibblePromote& promote, const Target& target) {
  using namespace promoting;
  return launch<promote_kernel>(target, 1, kThreads, kRowsAt + promote.experts * sizeof(int), promote);
}

}  // namespace nibble

NIBBLE_ENTRY(promote, NibblePromote, "scoring experts")
