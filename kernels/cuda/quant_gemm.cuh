// Quantized GEMM, dense and grouped, on the mma.sync tensor cores of sm_80 and later.
//
// The weights are the instruction's A operand and the rows lie along its 8-wide side, so one token wastes little.
// A block is `kSplits` pipelines that take turns along the depth, and whose sums meet in the epilogue. Within a
// pipeline each warp loads and unpacks its own channels, and the warps share the activations.
#pragma once

#include <algorithm>
#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "epilogue.cuh"
#include "self_routing.cuh"
#include "weight_loader.cuh"

namespace nibble {

template <class Gemm>
__global__ void __launch_bounds__(Gemm::kThreads, Gemm::kBlocksPerMultiprocessor)
    quant_gemm_kernel(const __grid_constant__ NibbleGemm gemm) {
  extern __shared__ __align__(128) char quant_shared[];
  // Later blocks start too late to gain from loading early. Once they have followed, they may read the logits through
  // the L1 cache; thousands of blocks would queue at the few L2 lines that hold them.
  const bool early = tiles_known_early(gemm) && blockIdx.x < 1024;
  if (!early) follow_previous();
  const Tile tile = Gemm::find_tile(gemm, !early);
  if (tile.rows > 0) Gemm(gemm, tile, quant_shared).run(early);
}

template <class T, Code kCode, int kRows, int kChannels, int kWarpChannels, int kSplits, int kStages>
class QuantGemm {
  static constexpr int kStrips = kWarpChannels / kStripChannels;
  static constexpr int kWarpsPerSplit = kChannels / kWarpChannels;
  static constexpr int kSumRegisters = kStrips * kRows / 2;
  using Weights = WeightLoader<kCodeBits<kCode>, kStrips>;
  using Inputs = RowLoader<kRows, 32 * kWarpsPerSplit>;
  using Mma = std::conditional_t<kIsHalf<T>, cute::SM80_16x8x16_F32F16F16F32_TN, cute::SM80_16x8x16_F32BF16BF16F32_TN>;

 public:
  using Tiles = Tiling<kRows, kChannels>;
  static constexpr int kThreads = 32 * kWarpsPerSplit * kSplits;
  // Caps the registers, so that small tiles have enough warps to hide the memory's latency.
  static constexpr int kResidentThreads = kSumRegisters <= 8 ? 768 : kSumRegisters <= 32 ? 512 : 256;
  static constexpr int kBlocksPerMultiprocessor = kResidentThreads / kThreads;

  // With the static part, which route_own_tile has.
  static constexpr int max_shared_bytes() {
    return dynamic_bytes(kRows) + (kRows <= NIBBLE_SELF_ROUTED_TOKENS ? kSelfRoutingBytes<kRows> : 0);
  }

  static cudaError_t launch(const NibbleGemm& gemm, const Target& target) {
    return nibble::launch<quant_gemm_kernel<QuantGemm>>(target, Tiles::count(gemm), kThreads,
                                                        dynamic_bytes(held_rows(gemm)), gemm);
  }

  __device__ __forceinline__ static Tile find_tile(const NibbleGemm& gemm, bool followed) {
    if constexpr (kRows <= NIBBLE_SELF_ROUTED_TOKENS) {
      if (gemm.choice.logits) return route_own_tile<kRows, kChannels, kThreads / 32>(gemm, followed);
    }
    return Tiles::at(gemm, blockIdx.x);
  }

  __device__ QuantGemm(const NibbleGemm& gemm, const Tile& tile, char* shared)
      : gemm_(gemm),
        tile_(tile),
        shared_(shared),
        shared_address_(__shfl_sync(kAllLanes, shared_address(shared), 0)),
        input_bytes_(__shfl_sync(kAllLanes, held_rows(gemm) * kRowBytes, 0)),
        lane_(threadIdx.x % 32),
        warp_(__shfl_sync(kAllLanes, threadIdx.x / 32, 0)),
        split_(warp_ / kWarpsPerSplit),
        channel_(warp_ % kWarpsPerSplit * kWarpChannels) {}

  __device__ __forceinline__ void run(bool early) {
    const Weights weights(gemm_.weights, tile_.expert, tile_.first_channel + channel_, lane_,
                          Tiles::weight_eviction(gemm_));
#pragma unroll
    for (int i = 0; i < kStages - 1; ++i) {
      if (step(i) < steps()) weights.load(weight_stage(i), step(i));
    }
    if (kCode != Code::kFp4 && has_short_groups(gemm_.weights)) {
#pragma unroll 1
      for (int i = 0; i < kStages - 1 && step(i) < steps(); ++i) weights.load_short_zeros(weight_stage(i), step(i));
    }
    const Inputs inputs = input_loader<kRows, 32 * kWarpsPerSplit>(gemm_, tile_, threadIdx.x % (32 * kWarpsPerSplit));
    // Not sooner: its loads share a scoreboard with those that find the rows, which would wait for them.
    const TileEpilogue<T, Smooth::kEither, kChannels, kThreads, kSplits> epilogue(gemm_, tile_);
    if (early) follow_previous();
#pragma unroll
    for (int i = 0; i < kStages - 1; ++i) {
      if (step(i) < steps()) inputs.load(input_stage(i), step(i));
      cute::cp_async_fence();
    }
    if (kCode == Code::kFp4 || gemm_.weights.prescaled) {
      sweep_fewest<kRows, Unpacking::kPrescaled>(weights, inputs);
    } else if constexpr (kCode != Code::kFp4) {
      has_short_groups(gemm_.weights) ? sweep<kRows, Unpacking::kBySteps>(weights, inputs)
                                      : sweep_fewest<kRows, Unpacking::kByHalves>(weights, inputs);
    }
    __syncthreads();
    const int split_stride = held_rows(gemm_) * kSumStride<kChannels>;
    spill_sums(reinterpret_cast<float*>(shared_) + split_ * split_stride);
    __syncthreads();
    epilogue.finish(reinterpret_cast<float*>(shared_), split_stride);
  }

 private:
  static constexpr int kWeightBytes = kThreads / 32 * kStages * Weights::kBytes;

  static constexpr int dynamic_bytes(int rows) {
    const int pipelines = kWeightBytes + kSplits * kStages * rows * kRowBytes;
    return std::max<int>(pipelines, kSplits * rows * kSumStride<kChannels> * sizeof(float));
  }

  // The smallest tile holds only the rows that exist, which leaves room for more blocks.
  __host__ __device__ static int held_rows(const NibbleGemm& gemm) { return kRows == 8 ? gemm.max_tile_rows : kRows; }

  __device__ int steps() const { return gemm_.weights.depth / kStageDepth; }
  __device__ int step(int turn) const { return turn * kSplits + split_; }
  __device__ uint32_t weight_stage(int stage) const {
    return shared_address_ + (warp_ * kStages + stage) * Weights::kBytes;
  }
  __device__ uint32_t input_stage(int stage) const {
    return shared_address_ + kWeightBytes +
           (split_ * kStages + stage) * (kRows == 8 ? input_bytes_ : kRows * kRowBytes);
  }
  __device__ static const char* pointer(uint32_t address) {
    return static_cast<const char*>(__cvta_shared_to_generic(address));
  }

  // An expert's last tile is often nearly empty: it multiplies only a half or a quarter of the rows.
  template <int kUsedRows, Unpacking kUnpacking>
  __device__ __forceinline__ void sweep_fewest(const Weights& weights, const Inputs& inputs) {
    if constexpr (kUsedRows > 8 && kUsedRows > kRows / 4) {
      if (tile_.rows <= kUsedRows / 2) return sweep_fewest<kUsedRows / 2, kUnpacking>(weights, inputs);
    }
    sweep<kUsedRows, kUnpacking>(weights, inputs);
  }

  template <int kUsedRows, Unpacking kUnpacking>
  __device__ __forceinline__ void sweep(const Weights& weights, const Inputs& inputs) {
    Atoms<T, kCode, kStrips, kUnpacking> atoms(gemm_.weights, lane_, kMaxGroups, Weights::zero_stride(kUnpacking));
    int reading = 0, writing = kStages - 1;
#pragma unroll 1
    for (int first = 0; first < steps(); first += kSplits) {
      const int now = first + split_;
      cute::cp_async_wait<kStages - 2>();
      kWarpsPerSplit == 1 ? __syncwarp() : __syncthreads();
      if (now >= steps()) break;
      if (const int ahead = now + (kStages - 1) * kSplits; ahead < steps()) {
        weights.load(weight_stage(writing), ahead);
        if constexpr (kUnpacking == Unpacking::kBySteps) weights.load_short_zeros(weight_stage(writing), ahead);
        inputs.load(input_stage(writing), ahead);
      }
      cute::cp_async_fence();
      const char* const stage = pointer(weight_stage(reading));
      atoms.load(stage, stage + Weights::kScalesAt, stage + Weights::zeros_at(kUnpacking));
      multiply<kUsedRows>(atoms, pointer(input_stage(reading)));
      writing = reading;
      reading = reading + 1 == kStages ? 0 : reading + 1;
    }
  }

  template <int kUsedRows, class Loaded>
  __device__ __forceinline__ void multiply(const Loaded& atoms, const char* inputs) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t a[2][kStrips][4];
      atoms.unpack(2 * half, a[0]);
      atoms.unpack(2 * half + 1, a[1]);
      const char* rows = inputs + swizzled(min(lane_ % 8, held_rows(gemm_) - 1), 4 * half + lane_ / 8);
#pragma unroll
      for (int block = 0; block < kUsedRows / 8; ++block) {
        uint32_t b[2][2];
        cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<const cute::uint128_t*>(rows + block * 8 * kRowBytes), b[0][0],
                                      b[0][1], b[1][0], b[1][1]);
#pragma unroll
        for (int j = 0; j < 2; ++j) {
#pragma unroll
          for (int i = 0; i < kStrips; ++i) {
            float (&d)[4] = sums_[i][block];
            Mma::fma(d[0], d[1], d[2], d[3], a[j][i][0], a[j][i][1], a[j][i][2], a[j][i][3], b[j][0], b[j][1], d[0],
                     d[1], d[2], d[3]);
          }
        }
      }
    }
  }

  __device__ __forceinline__ void spill_sums(float* to) const {
#pragma unroll
    for (int block = 0; block < kRows / 8; ++block) {
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const int row = block * 8 + lane_ % 4 * 2 + j;
        if (row >= tile_.rows) continue;
#pragma unroll
        for (int i = 0; i < kStrips; ++i) {
          float* pair = to + row * kSumStride<kChannels> + channel_ + i * kStripChannels + lane_ / 4 * 2;
          *reinterpret_cast<float2*>(pair) = {sums_[i][block][j], sums_[i][block][j + 2]};
        }
      }
    }
  }

  const NibbleGemm& gemm_;
  const Tile& tile_;
  char* shared_;
  uint32_t shared_address_, input_bytes_;
  unsigned lane_, warp_, split_, channel_;
  float sums_[kStrips][kRows / 8][4] = {};
};

}  // namespace nibble
