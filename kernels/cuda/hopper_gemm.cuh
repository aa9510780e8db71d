// GEMM on Hopper's wgmma, dense and grouped: a block's shared memory, and its launch.
//
// Blocks are persistent. In each, a producer warpgroup fills a ring of stages and two consumer warpgroups multiply
// them. The unpacked weights are wgmma's register operand, and the rows lie along its flexible side.
#pragma once

#include <algorithm>

#include "row_loader.cuh"
#include "tensor_map.cuh"
#include "unpack.cuh"

namespace nibble {

struct HopperArguments {
  CUtensorMap codes, scales, zeros, input;
  NibbleGemm gemm;
  int input_box_rows;
};

template <class Gemm>
__device__ __forceinline__ void run_hopper_block(const HopperArguments& arguments, char* shared);

template <class Gemm>
__global__ void __launch_bounds__(Gemm::kThreads, Gemm::kBlocksPerMultiprocessor)
    hopper_kernel(const __grid_constant__ HopperArguments arguments) {
#ifdef __CUDA_ARCH__
  extern __shared__ __align__(1024) char hopper_shared[];
  run_hopper_block<Gemm>(arguments, hopper_shared);
#endif
}

template <class Element, Code kWeightCode, int kTileRows, int kTileChannels, int kDepthSplits, int kMaxStages>
struct HopperGemm {
  using T = Element;
  static constexpr Code kCode = kWeightCode;
  static constexpr int kBits = kCodeBits<kCode>, kRows = kTileRows, kChannels = kTileChannels;
  using Tiles = Tiling<kRows, kChannels>;
  // Where tiles are too few to fill the GPU, a cluster of this many blocks shares each one's depth.
  static constexpr int kSplits = kDepthSplits;

  static constexpr int kConsumerWarps = 8, kProducerThreads = 128, kThreads = 32 * kConsumerWarps + kProducerThreads;
  static constexpr int kStrips = kChannels / kStripChannels, kWarpStrips = kStrips / kConsumerWarps;
  static constexpr int kBlocksPerMultiprocessor = kChannels == 128 && kRows <= 64 && kSplits == 1 ? 2 : 1;

  // A stage: rows, codes, scales and zero points. Unquantized weights are the even channels' rows, then the odd ones'.
  static constexpr bool kHasScales = kCode != Code::kFloat;
  static constexpr int kStripCodeBytes = kAtomBytes<kBits>, kOddChannelsAt = kChannels / 2 * kRowBytes;
  static constexpr int kGroupRoom = kHasScales ? kStrips * kMaxGroups : 0;
  static constexpr int kCodesAt = kRows * kRowBytes, kScalesAt = kCodesAt + kStrips * kStripCodeBytes;
  static constexpr int kZerosAt = kScalesAt + kGroupRoom * kGroupScaleBytes;
  static constexpr int kStageBytes = ceil_div(kZerosAt + kGroupRoom * kGroupZeroBytes, 1024) * 1024;
  // The stages are followed by the sums of a cluster's other blocks, then the barriers. The driver keeps 1 KiB a block.
  static constexpr int kPartialBytes = (kSplits - 1) * kRows * kChannels * sizeof(float);
  static constexpr int kTailBytes = kPartialBytes + 2 * kMaxStages * sizeof(uint64_t);
  static constexpr int kStages =
      std::min(kMaxStages, (228 * 1024 / kBlocksPerMultiprocessor - 1024 - kTailBytes) / kStageBytes);
  static constexpr int kPartialsAt = kStages * kStageBytes, kBarriersAt = kPartialsAt + kPartialBytes;

  // Short boxes let an expert's tile load little more than the rows it has.
  static constexpr int kShortBoxRows = 32;
  static_assert(kRows % kShortBoxRows == 0);

  // This block's share of the depth, in stages. It may be empty.
  __device__ static int first_step(const NibbleGemm& gemm, unsigned split = blockIdx.x % kSplits) {
    return gemm.weights.depth / kStageDepth * split / kSplits;
  }
  __device__ static int end_step(const NibbleGemm& gemm) { return first_step(gemm, blockIdx.x % kSplits + 1); }

  // Whether the producer's threads copy the rows, and not TMA.
  __host__ __device__ static bool copies_rows(const NibbleGemm& gemm) { return gemm.gather; }

  static cudaError_t launch(const NibbleGemm& gemm, const Target& target) {
    const NibbleWeights& weights = gemm.weights;
    const int64_t strips = int64_t{weights.experts} * weights.channels / kStripChannels;
    if (strips * (kHasScales ? 1 : kStripChannels / 2) > INT_MAX || Tiles::count(gemm) > INT_MAX)
      return cudaErrorInvalidConfiguration;
    const auto per_strip = [&](const void* words, int64_t count, int per_stage, int bytes) {
      return WordMatrix{words, strips, count * bytes / 4, kStrips, per_stage * bytes / 4};
    };
    const int groups = groups_per_stage(weights);
    HopperArguments arguments{};
    arguments.gemm = gemm;
    arguments.input_box_rows = gemm.tiles ? kShortBoxRows : kRows;
    if constexpr (kHasScales) {
      NIBBLE_TRY(describe(per_strip(weights.values, weights.depth / kStageDepth, 1, kStripCodeBytes), arguments.codes));
      NIBBLE_TRY(describe(per_strip(weights.scales, weights.groups, groups, kGroupScaleBytes), arguments.scales));
    } else {
      // A row of this matrix is a pair of channels.
      const WordMatrix pairs{
          weights.values, strips * kStripChannels / 2, weights.depth, kChannels / 2, kRowBytes / 4, true};
      NIBBLE_TRY(describe(pairs, arguments.codes));
    }
    if (weights.zeros) {
      NIBBLE_TRY(describe(per_strip(weights.zeros, weights.groups, groups, kGroupZeroBytes), arguments.zeros));
    }
    if (!copies_rows(gemm)) {
      const WordMatrix input{gemm.input,    gemm.rows, gemm.input_stride / 2, arguments.input_box_rows,
                             kRowBytes / 4, true};
      NIBBLE_TRY(describe(input, arguments.input));
    }
    int multiprocessors = 0;
    NIBBLE_TRY(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, target.device));
    const int64_t tiles = Tiles::count(gemm), resident = multiprocessors * kBlocksPerMultiprocessor;
    const int64_t blocks = kSplits > 1 ? tiles * kSplits : std::min(tiles, resident);
    return nibble::launch<hopper_kernel<HopperGemm>, kSplits>(target, blocks, kThreads, kPartialsAt + kTailBytes,
                                                              arguments);
  }
};

}  // namespace nibble

// The host pass needs none of this, and would spend seconds parsing CuTe's wgmma atoms.
#ifdef __CUDA_ARCH__
#include "hopper_roles.cuh"
#endif
