// Quantized GEMM with 16-bit activations, dense and grouped, on Hopper's wgmma. hopper_block.cuh has the rest.
#pragma once

#include "hopper_block.cuh"

namespace nibble {

template <class Gemm>
class HalfMainLoop;

template <class T, Code kCode, int kRows, int kChannels, int kSplits, int kStages>
using HopperGemm = HopperBlock<HalfMainLoop, T, kCode, 2, kRows, kChannels, kSplits, kStages>;

#ifdef __CUDA_ARCH__
template <class Gemm>
class HalfMainLoop {
 public:
  __device__ HalfMainLoop(const NibbleGemm& gemm, char* shared, int warp) : gemm_(gemm), ring_(shared), warp_(warp) {}

  __device__ __forceinline__ void add_products(WarpSums<Gemm>& sums, int rows) {
    fence(sums);
    if (Gemm::kCode == Code::kFp4 || gemm_.weights.prescaled) {
      sweep_fewest<Gemm::kRows, Unpacking::kPrescaled>(sums, rows);
    } else if constexpr (Gemm::kCode != Code::kFp4) {
      has_short_groups(gemm_.weights) ? sweep<Gemm::kRows, Unpacking::kBySteps>(sums)
                                      : sweep_fewest<Gemm::kRows, Unpacking::kByHalves>(sums, rows);
    }
    fence(sums);
  }

 private:
  using T = typename Gemm::T;
  static constexpr int kBits = Gemm::kBits, kStrips = Gemm::kWarpStrips;
  using Fragments = uint32_t[2][kStrips][4];

  // wgmma's row count is part of the instruction, so there is a main loop for each.
  template <int kRows, Unpacking kUnpacking>
  __device__ __forceinline__ void sweep_fewest(WarpSums<Gemm>& sums, int rows) {
    constexpr int kStep = (Gemm::kRows > 160 ? 32 : 16) * (kUnpacking == Unpacking::kPrescaled ? 1 : 2);
    if constexpr (kRows > kStep) {
      if (rows <= kRows - kStep) return sweep_fewest<kRows - kStep, kUnpacking>(sums, rows);
    }
    sweep<kRows, kUnpacking>(sums);
  }

  // Each half of a stage is unpacked while the tensor cores work on the half before it; the branches also keep ptxas
  // from undoing that order. Nothing is in flight when the loop turns, because ptxas would hold those operands, of
  // every loop, for the whole kernel.
  template <int kRows, Unpacking kUnpacking>
  __device__ __forceinline__ void sweep(WarpSums<Gemm>& sums) {
    const int groups = groups_per_stage(gemm_.weights), first = warp_ * kStrips;
    const int codes_at = Gemm::kCodesAt + first * kAtomBytes<kBits>;
    const int scales_at = Gemm::kScalesAt + first * groups * kGroupScaleBytes;
    const int zeros_at = Gemm::kZerosAt + first * groups * kGroupZeroBytes;
    Atoms<T, Gemm::kCode, kStrips, kUnpacking> atoms(gemm_.weights, threadIdx.x % 32, groups, groups);
    const auto load = [&] {
      atoms.load(ring_.stage() + codes_at, ring_.stage() + scales_at, ring_.stage() + zeros_at);
    };
    Fragments front, back;
    ring_.wait_until_filled();
    load();
    atoms.unpack(0, front[0]), atoms.unpack(1, front[1]);
#pragma unroll 1
    for (int left = Gemm::end_step(gemm_) - Gemm::first_step(gemm_); left > 0; --left) {
      const uint64_t rows = rows_descriptor(ring_.stage());
      Barrier& emptied = ring_.emptied();
      multiply<kRows>(front, rows, sums);
      ring_.advance();
      if (left > 1) ring_.wait_until_filled();
      atoms.unpack(2, back[0]), atoms.unpack(3, back[1]);
      multiply<kRows>(back, rows + 4, sums);
      if (left > 1) {
        load();
        cute::warpgroup_wait<1>();
        fence(front);
        atoms.unpack(0, front[0]), atoms.unpack(1, front[1]);
        fence(front);
      }
      cute::warpgroup_wait<0>();
      fence(back);
      emptied.arrive_if(threadIdx.x % 32 == 0);
    }
  }

  template <int kRows>
  __device__ __forceinline__ static void multiply(Fragments& a, uint64_t b, WarpSums<Gemm>& sums) {
    fence(a);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < 2 * kStrips; ++i) {
      wgmma<T, kRows>(a[i / kStrips][i % kStrips], b + i / kStrips * 2, sums[i % kStrips]);
    }
    cute::warpgroup_commit_batch();
  }

  const NibbleGemm& gemm_;
  Ring<Gemm> ring_;
  int warp_;
};
#endif

}  // namespace nibble
