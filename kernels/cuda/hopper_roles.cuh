// A Hopper block's body: it sets up the barriers, then parts into the producer and the consumers.
#pragma once

#include "hopper_epilogue.cuh"
#include "hopper_main_loop.cuh"
#include "hopper_producer.cuh"

namespace nibble {

// Adds a cluster's sums, in order, in its first block, and says whether this is that block.
template <class Gemm>
__device__ __forceinline__ bool gather_splits(WarpSums<Gemm>& sums, char* shared) {
  if constexpr (Gemm::kSplits == 1) return true;
  constexpr int kThreads = 32 * Gemm::kConsumerWarps, kPerStrip = Gemm::kRows / 8,
                kQuads = Gemm::kWarpStrips * kPerStrip;
  const auto slot = [&](int split, int quad) {
    return reinterpret_cast<float4*>(shared + Gemm::kPartialsAt) + ((split - 1) * kQuads + quad) * kThreads +
           threadIdx.x;
  };
  const auto own = [&](int quad) { return sums[quad / kPerStrip] + quad % kPerStrip * 4; };
  const int split = blockIdx.x % Gemm::kSplits;
  sync_cluster();  // The first block must have started before its shared memory is written.
  if (split > 0) {
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) store_in_first_block(slot(split, quad), own(quad));
  }
  sync_cluster();
  if (split > 0) return false;
#pragma unroll 1
  for (int other = 1; other < Gemm::kSplits; ++other) {
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) {
      const float4 part = *slot(other, quad);
      own(quad)[0] += part.x, own(quad)[1] += part.y, own(quad)[2] += part.z, own(quad)[3] += part.w;
    }
  }
  return true;
}

// One consumer warp. It owns neighbouring strips, for all of a tile's rows.
template <class Gemm>
__device__ __forceinline__ void consume(const NibbleGemm& gemm, char* shared, int warp) {
  follow_previous();
  MainLoop<Gemm> main_loop(gemm, shared, warp);
  Schedule<Gemm> schedule(gemm);
  for (Tile tile; schedule.next(tile);) {
    // These tell the compiler that the warp stays converged, so that the main loop uses uniform registers.
    __syncwarp();
    tile.rows = __shfl_sync(kAllLanes, tile.rows, 0);
    const RegisterEpilogue<Gemm> epilogue(gemm, tile, warp);
    epilogue.prefetch();
    WarpSums<Gemm> sums = {};
    if (Gemm::kSplits == 1 || Gemm::first_step(gemm) < Gemm::end_step(gemm)) main_loop.add_products(sums, tile.rows);
    if (gather_splits<Gemm>(sums, shared)) epilogue.finish(sums);
    if (Gemm::kSplits > 1) break;  // A cluster has one tile.
  }
}

template <class Gemm>
__device__ __forceinline__ void run_hopper_block(const HopperArguments& arguments, char* shared) {
  if (threadIdx.x == 0) {
    Ring<Gemm> ring(shared);
    for (int i = 0; i < Gemm::kStages; ++i, ring.advance()) {
      ring.filled().init(Producer<Gemm>::arrivals(arguments.gemm));
      ring.emptied().init(Gemm::kConsumerWarps);
    }
    publish_barriers();
  } else if (threadIdx.x == 32) {
    prefetch(arguments.codes);
    if (Gemm::kHasScales) prefetch(arguments.scales);
    if (!Gemm::copies_rows(arguments.gemm)) prefetch(arguments.input);
  }
  __syncthreads();
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  constexpr bool kAlone = Gemm::kBlocksPerMultiprocessor == 1;
  if (warp >= Gemm::kConsumerWarps) {
    if constexpr (kAlone) give_up_registers<40>();
    Producer<Gemm>(arguments, shared, warp - Gemm::kConsumerWarps).run();
  } else {
    if constexpr (kAlone) take_registers<232>();
    consume<Gemm>(arguments.gemm, shared, warp);
  }
}

}  // namespace nibble
