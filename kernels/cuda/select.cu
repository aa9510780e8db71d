// Picks the tiles of a range of places out of a table. One block goes through it, a thread to a slot.
#include "decoder.cuh"
#include "nibble_host.h"

namespace nibble {
namespace selecting {

constexpr int kWarps = 8, kThreads = 32 * kWarps;

// The tile as it is to be written, with no rows if it is not kept.
__device__ __forceinline__ uint4 kept_tile(const NibbleSelect& select, int slot) {
  if (slot >= select.tile_slots) return {};
  const uint4 tile = load(reinterpret_cast<const uint4*>(select.tiles) + slot);
  if (tile.z == 0) return {};
  const uint32_t expert = load(select.places + tile.x) - select.first_place;
  return expert < static_cast<uint32_t>(select.place_count) ? uint4{expert, tile.y, tile.z, 0} : uint4{};
}

// How many of the block's earlier threads keep their tile. `total` grows by those that all keep.
__device__ __forceinline__ int count_before(bool keeps, int& total) {
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const uint32_t keepers = __ballot_sync(kAllLanes, keeps);
  if (lane == 0) shared<int>(warp * sizeof(int)) = __popc(keepers);
  __syncthreads();
  int before = __popc(keepers & ((1u << lane) - 1));
#pragma unroll
  for (int other = 0; other < kWarps; ++other) {
    const int count = shared<int>(other * sizeof(int));
    before += other < warp ? count : 0;
    total += count;
  }
  __syncthreads();
  return before;
}

__global__ void __launch_bounds__(kThreads) select_kernel(const __grid_constant__ NibbleSelect select) {
  uint4* const selected = reinterpret_cast<uint4*>(select.selected);
  follow_previous();
  int total = 0;
  for (int first = 0; first < select.tile_slots; first += kThreads) {
    const uint4 tile = kept_tile(select, first + threadIdx.x);
    uint4* const next = selected + total;
    const int before = count_before(tile.z != 0, total);
    if (tile.z != 0) store(next + before, tile);
  }
  for (int slot = total + threadIdx.x; slot < select.tile_slots; slot += kThreads) store(selected + slot, uint4{});
}

}  // namespace selecting

cudaError_t launch_select(const NibbleSelect& select, const Target& target) {
  using namespace selecting;
  return launch<select_kernel>(target, 1, kThreads, kWarps * sizeof(int), select);
}

}  // namespace nibble

NIBBLE_ENTRY(select, NibbleSelect, "selecting experts' tiles")
