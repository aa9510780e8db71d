// int4 weights times int8 activations, dense and grouped, on Hopper's wgmma. hopper_block.cuh has the rest.
//
// Each group's products are summed exactly, in int32, then scaled by the weights' and the row's scale and added in
// f32. That costs three instructions per sum and group, so the int8 tensor cores win only with long groups.
#pragma once

#include "hopper_block.cuh"

namespace nibble {

template <class Gemm>
class Int8MainLoop;

template <class T, Code kCode, int kRows, int kChannels, int kStages>
using W4a8Gemm = HopperBlock<Int8MainLoop, T, kCode, 1, kRows, kChannels, 1, kStages>;

#ifdef __CUDA_ARCH__
template <class Gemm>
class Int8MainLoop {
 public:
  __device__ Int8MainLoop(const NibbleGemm& gemm, char* shared, int warp) : gemm_(gemm), ring_(shared), warp_(warp) {}

  __device__ __forceinline__ void add_products(WarpSums<Gemm>& sums, int rows) {
    const int shift = gemm_.weights.group_shift;
    if (shift >= 7) return sweep_fewest<Gemm::kRows>(sums[0], rows);
    shift == 6 ? sweep<Gemm::kRows, 2>(sums[0]) : sweep<Gemm::kRows, 4>(sums[0]);
  }

 private:
  using T = typename Gemm::T;
  static_assert(Gemm::kCode == Code::kInt4 && Gemm::kWarpStrips == 1);

  __device__ static int lane() { return threadIdx.x % 32; }

  template <int kRows>
  __device__ __forceinline__ void sweep_fewest(float* sums, int rows) {
    if constexpr (kRows > 32) {
      if (rows <= kRows - 32) return sweep_fewest<kRows - 32>(sums, rows);
    }
    sweep<kRows, 1>(sums);
  }

  // A stage has `kGroups` groups. The rows go in two halves, so that one is scaled while the other is multiplied.
  template <int kRows, int kGroups>
  __device__ __forceinline__ void sweep(float* sums) {
    constexpr int kHalf = kRows / 2, kSteps = 4 / kGroups;
    constexpr float kSubnormal = kIsHalf<T> ? 0x1p-24f : 0x1p-133f;
    const float2 units = gemm_.weights.prescaled ? float2{kSubnormal, 16 * kSubnormal} : float2{1, 1};
#pragma unroll 1
    for (int left = Gemm::end_step(gemm_); left > 0; --left, ring_.advance()) {
      ring_.wait_until_filled();
      const char* stage = ring_.stage();
#pragma unroll 1
      for (int group = 0; group < kGroups; ++group) {
        const int pair = (warp_ * kGroups + group) * 8 + lane() / 4;
        uint32_t a[kSteps][4], products[2][kHalf / 2];
        unpack(stage, group * kSteps, pair, a);
        fence(a);
        cute::warpgroup_arrive();
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          const uint64_t rows = rows_descriptor(stage + half * kHalf * kRowBytes) + 2 * group * kSteps;
#pragma unroll
          for (int step = 0; step < kSteps; ++step)
            wgmma<int8_t, kHalf>(a[step], rows + 2 * step, products[half], step > 0);
          cute::warpgroup_commit_batch();
        }
        const Pair<T> stored = reinterpret_cast<const Pair<T>*>(stage + Gemm::kScalesAt)[pair];
        const float scales[] = {static_cast<float>(stored.x) * units.x, static_cast<float>(stored.y) * units.y};
        const float* row_scales = reinterpret_cast<const float*>(stage + Gemm::kRowScalesAt);
        cute::warpgroup_wait<1>();
        add_scaled(sums, products[0], scales, row_scales);
        cute::warpgroup_wait<0>();
        add_scaled(sums + kHalf / 2, products[1], scales, row_scales + kHalf);
      }
      __syncwarp();
      ring_.emptied().arrive_if(lane() == 0);
    }
  }

  // The A fragments of 32-deep steps, as code - zero. Each step is two of the lane's words.
  template <int kSteps>
  __device__ __forceinline__ void unpack(const char* stage, int first_step, int pair, uint32_t (&a)[kSteps][4]) const {
    const char* codes =
        stage + Gemm::kCodesAt + warp_ * Gemm::kStripCodeBytes + lane() * 16 + first_step / 2 * kAtomBytes<4>;
    uint32_t words[2 * kSteps];
    if constexpr (kSteps == 1) {
      const uint2 loaded = reinterpret_cast<const uint2*>(codes)[first_step % 2];
      words[0] = loaded.x, words[1] = loaded.y;
    } else {
      Codes<2 * kSteps> loaded;
      loaded.load(codes, 0);
      memcpy(words, loaded.words, sizeof words);
    }
    const uint32_t zeros =
        gemm_.weights.zeros ? reinterpret_cast<const uint16_t*>(stage + Gemm::kZerosAt)[pair] : 0x0808;
    // Adding 128 - zero carries into no other byte; flipping the top bits then takes the 128 away.
    const uint32_t offsets[] = {0x80808080 - __byte_perm(zeros, 0, 0), 0x80808080 - __byte_perm(zeros, 0, 0x1111)};
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i)
      a[i / 4][i % 4] = ((words[i / 2] >> (i % 2 * 4) & 0x0f0f0f0f) + offsets[i % 2]) ^ 0x80808080;
  }

  template <int kCount>
  __device__ __forceinline__ static void add_scaled(float* sums, uint32_t (&products)[kCount], const float (&scales)[2],
                                                    const float* row_scales) {
    fence(products);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float2 rows = reinterpret_cast<const float2*>(row_scales)[i / 4 * 4 + lane() % 4];
      sums[i] += static_cast<float>(static_cast<int>(products[i])) * scales[i / 2 % 2] * (i % 2 ? rows.y : rows.x);
    }
  }

  const NibbleGemm& gemm_;
  Ring<Gemm> ring_;
  int warp_;
};
#endif

}  // namespace nibble
