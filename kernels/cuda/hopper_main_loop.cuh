// The products of one of a Hopper block's consumer warps.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "hopper_epilogue.cuh"
#include "hopper_ring.cuh"
#include "unpack.cuh"

namespace nibble {

// Stands in for `Atoms` where the weights are 16-bit rows. A fragment's upper rows are a strip's even channels.
template <class Gemm>
class FloatAtoms {
 public:
  __device__ FloatAtoms(const NibbleWeights&, unsigned lane, int, int) : lane_(lane) {}

  __device__ __forceinline__ void load(const char* even_rows, const char*, const char*) {
    rows_ = even_rows + lane_ / 8 % 2 * Gemm::kOddChannelsAt;
  }

  __device__ __forceinline__ void unpack(int step, uint32_t (&fragments)[Gemm::kWarpStrips][4]) const {
#pragma unroll
    for (int i = 0; i < Gemm::kWarpStrips; ++i) {
      const char* row = rows_ + swizzled(8 * i + lane_ % 8, 2 * step + lane_ / 16);
      uint32_t (&words)[4] = fragments[i];
      cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<const cute::uint128_t*>(row), words[0], words[1], words[2],
                                    words[3]);
    }
  }

 private:
  unsigned lane_;
  const char* rows_;
};

template <class Gemm>
class MainLoop {
 public:
  __device__ MainLoop(const NibbleGemm& gemm, char* shared, int warp) : gemm_(gemm), ring_(shared), warp_(warp) {}

  __device__ __forceinline__ void add_products(WarpSums<Gemm>& sums, int rows) {
    fence(sums);
    constexpr bool kHasOneLoop = Gemm::kCode == Code::kFp4 || Gemm::kCode == Code::kFloat;
    if (kHasOneLoop || gemm_.weights.prescaled) {
      sweep_fewest<Gemm::kRows, Unpacking::kPrescaled>(sums, rows);
    } else if constexpr (!kHasOneLoop) {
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
    const int codes_at = Gemm::kCodesAt + first * (Gemm::kCode == Code::kFloat ? 8 * kRowBytes : kAtomBytes<kBits>);
    const int scales_at = Gemm::kScalesAt + first * groups * kGroupScaleBytes;
    const int zeros_at = Gemm::kZerosAt + first * groups * kGroupZeroBytes;
    using Weights =
        std::conditional_t<Gemm::kCode == Code::kFloat, FloatAtoms<Gemm>, Atoms<T, Gemm::kCode, kStrips, kUnpacking>>;
    Weights atoms(gemm_.weights, threadIdx.x % 32, groups, groups);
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

}  // namespace nibble
