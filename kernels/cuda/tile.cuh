// Which rows, expert and channels a block computes.
#pragma once

#include "launch.cuh"
#include "nibble_kernels.h"

namespace nibble {

// The depth of one pipeline stage, and the bytes of one 16-bit row in it.
constexpr int kStageDepth = 64;
constexpr int kRowBytes = kStageDepth * 2;

struct Tile {
  int expert;
  int first_row;
  int rows;  // 0 in an unused slot
  int first_channel;
  const int* scattered_rows = nullptr;  // where the rows are not consecutive

  __device__ int row(int i) const { return scattered_rows ? scattered_rows[i] : first_row + i; }
};

// Which lines Hopper's L2 cache gives up first, as `createpolicy` encodes it.
enum class Eviction : uint64_t { kNormal = 0x1000000000000000, kFirst = 0x12f0000000000000 };

template <int kRows, int kChannels>
struct Tiling {
  __host__ __device__ static int slots(const NibbleGemm& gemm) {
    return gemm.tile_slots ? gemm.tile_slots : ceil_div(gemm.rows, kRows);
  }

  __host__ __device__ static int64_t count(const NibbleGemm& gemm) {
    return int64_t{slots(gemm)} * ceil_div(gemm.weights.channels, kChannels);
  }

  // Weights that only one tile reads should not push out the rows that the next launch reads. Experts have one tile
  // each, or nearly all do, if they are self-routed or fill at most three quarters of it on average.
  __device__ static Eviction weight_eviction(const NibbleGemm& gemm) {
    const int max_rows = gemm.tile_slots ? kRows * 3 / 4 * gemm.weights.experts : kRows;
    return gemm.rows <= max_rows || gemm.choice.logits ? Eviction::kFirst : Eviction::kNormal;
  }

  // Tiles are numbered down bands of slots, so that those which run together share rows and weights in the L2 cache.
  __device__ static Tile at(const NibbleGemm& gemm, unsigned index) {
    constexpr unsigned kBand = 8;
    const unsigned per_band = kBand * ceil_div(gemm.weights.channels, kChannels);
    const unsigned first_slot = index / per_band * kBand, within = index % per_band;
    const unsigned height = min(kBand, slots(gemm) - first_slot);
    const int slot = first_slot + within % height, first_channel = within / height * kChannels;
    if (!gemm.tiles) return {0, slot * kRows, min(kRows, gemm.rows - slot * kRows), first_channel};
    const int4 entry = __ldcg(reinterpret_cast<const int4*>(gemm.tiles) + slot);
    return {entry.x, entry.y, entry.z, first_channel};
  }
};

// Whether a block knows its weights before the previous kernel ends.
__device__ __forceinline__ bool tiles_known_early(const NibbleGemm& gemm) {
  return !gemm.tile_slots || gemm.tiles_ready;
}

__device__ __forceinline__ int input_row(const NibbleGemm& gemm, int row) {
  if (gemm.gather) return __ldcg(gemm.gather + row);
  return gemm.input_per_token ? row / gemm.choice.top_k : row;
}

}  // namespace nibble
