// The epilogue of the Hopper kernels. It works on the sums where they are and stores from there, so that it needs no
// shared memory and no barrier, and its independent chains keep a lone warp busy.
#pragma once

#include "activation.cuh"
#include "hopper_ops.cuh"

namespace nibble {

// Element 4b + 2c + j of a strip is lane 4g + t's channel 2g + c in row 8b + 2t + j.
template <class Gemm>
using WarpSums = float[Gemm::kWarpStrips][Gemm::kRows / 2];

// One lane's column of a tile's output, from its own first row down.
template <class Output>
class OutputColumn {
 public:
  __device__ OutputColumn(const NibbleGemm& gemm, const Tile& tile, int row, int column)
      : top_(reinterpret_cast<char*>(static_cast<Output*>(gemm.output) +
                                     int64_t{tile.first_row + row} * gemm.output_stride + column)),
        row_bytes_(gemm.output_stride * sizeof(Output)),
        rows_(column < gemm.output_stride ? tile.rows - row : 0) {}

  template <class Value>
  __device__ __forceinline__ void store(int down, Value value) const {
    store_if(down < rows_, top_ + uint64_t{row_bytes_} * down, value);
  }

 private:
  char* top_;
  uint32_t row_bytes_;
  int rows_;
};

template <class Gemm>
class RegisterEpilogue {
 public:
  __device__ RegisterEpilogue(const NibbleGemm& gemm, const Tile& tile, int warp)
      : gemm_(gemm), tile_(tile), first_channel_(tile.first_channel + warp * kStrips * kStripChannels) {}

  // Brings the multipliers and biases into the cache; there are no registers to hold them meanwhile.
  __device__ void prefetch() const {
    for (const float* terms : {gemm_.weights.multipliers, gemm_.weights.biases}) {
      if (terms) asm volatile("prefetch.global.L1 [%0];" ::"l"(terms + term_index(lane() % kStrips)));
    }
  }

  __device__ __forceinline__ void finish(WarpSums<Gemm>& sums) const {
    scale(sums);
    if (gemm_.activation.gated) return finish_gated(sums);
    if (gemm_.activation.function != NIBBLE_IDENTITY) {
#pragma unroll
      for (auto& strip : sums) activate<Smooth::kEither>(gemm_.activation, strip);
    }
    gemm_.output_type == NIBBLE_F32 ? store_plain<float>(sums) : store_plain<T>(sums);
  }

 private:
  using T = typename Gemm::T;
  static constexpr int kStrips = Gemm::kWarpStrips;
  // The rows that one lane has. Its `i`th is `down(i)` below its first, and has the sums `at(i)` and `at(i) + 2`.
  static constexpr int kLaneRows = Gemm::kRows / 4;
  __device__ static constexpr int down(int i) { return i / 2 * 8 + i % 2; }
  __device__ static constexpr int at(int i) { return i / 2 * 4 + i % 2; }

  __device__ static int lane() { return threadIdx.x % 32; }
  __device__ static int first_row() { return lane() % 4 * 2; }
  __device__ int channel(int strip) const { return first_channel_ + strip * kStripChannels + lane() / 4 * 2; }
  __device__ int64_t term_index(int strip) const {
    return int64_t{tile_.expert} * gemm_.weights.channels + min(channel(strip), gemm_.weights.channels - 2);
  }

  __device__ __forceinline__ void scale(WarpSums<Gemm>& sums) const {
    const NibbleWeights& weights = gemm_.weights;
    if (gemm_.row_scales) {
#pragma unroll
      for (int first = 0; first < Gemm::kRows; first += 32) {
        const float own =
            __ldcg(gemm_.row_scales + input_row(gemm_, tile_.first_row + min(first + lane(), tile_.rows - 1)));
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const float scale = __shfl_sync(kAllLanes, own, first_row() + down(i));
#pragma unroll
          for (auto& strip : sums) strip[first / 2 + at(i)] *= scale, strip[first / 2 + at(i) + 2] *= scale;
        }
      }
    }
    if (!weights.multipliers && !weights.biases) return;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const auto load = [&](const float* terms, float absent) {
        return terms ? __ldg(reinterpret_cast<const float2*>(terms + term_index(strip))) : float2{absent, absent};
      };
      const float2 multipliers = load(weights.multipliers, 1), biases = load(weights.biases, 0);
#pragma unroll
      for (int i = 0; i < Gemm::kRows / 2; ++i) {
        sums[strip][i] = i & 2 ? sums[strip][i] * multipliers.y + biases.y : sums[strip][i] * multipliers.x + biases.x;
      }
    }
  }

  template <class Output>
  __device__ __forceinline__ void store_plain(const WarpSums<Gemm>& sums) const {
    constexpr bool kWide = sizeof(Output) == 4;
    const bool paired =
        gemm_.output_stride % 2 == 0 && reinterpret_cast<uintptr_t>(gemm_.output) % (2 * sizeof(Output)) == 0;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      const OutputColumn<Output> left(gemm_, tile_, first_row(), channel(strip)),
          right(gemm_, tile_, first_row(), channel(strip) + 1);
      if (paired) {
#pragma unroll
        for (int i = 0; i < kLaneRows; ++i) {
          const float low = sums[strip][at(i)], high = sums[strip][at(i) + 2];
          kWide ? left.store(down(i), float2{low, high}) : left.store(down(i), round_pair<T>(low, high));
        }
      } else {
#pragma unroll
        for (int i = 0; i < kLaneRows; ++i) {
          left.store(down(i), static_cast<Output>(sums[strip][at(i)]));
          right.store(down(i), static_cast<Output>(sums[strip][at(i) + 2]));
        }
      }
    }
  }

  // A lane's two channels are a gate and its up, so it has one column of each strip's eight.
  __device__ __forceinline__ void finish_gated(const WarpSums<Gemm>& sums) const {
    constexpr int kCount = kLaneRows * kStrips;
    float gates[kCount], ups[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i)
      gates[i] = sums[i % kStrips][at(i / kStrips)], ups[i] = sums[i % kStrips][at(i / kStrips) + 2];
    activate<Smooth::kEither>(gemm_.activation, gates, ups);
    if (gemm_.output_type == NIBBLE_F32) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        OutputColumn<float>(gemm_, tile_, first_row(), channel(i % kStrips) / 2).store(down(i / kStrips), gates[i]);
      }
      return;
    }
    // Transposing two values of every lane gives each lane two neighbouring columns: of the first value's row and
    // strip in even groups of four lanes, of the second's in odd ones. The rows of FC1's output are always aligned.
    const int odd = lane() / 4 % 2;
    const OutputColumn<T> output(gemm_, tile_, lane() / 8 * 2 + (kStrips == 2 ? 0 : odd),
                                 first_channel_ / 2 + (kStrips == 2 ? odd * 8 : 0) + lane() % 4 * 2);
#pragma unroll
    for (int i = 0; i < kCount; i += 2)
      output.store(down(i / kStrips), transposed(round_pair<T>(gates[i], gates[i + 1])));
  }

  const NibbleGemm& gemm_;
  const Tile& tile_;
  int first_channel_;
};

}  // namespace nibble
