// Grouped GEMM on 16-bit weights, on CUTLASS's CuTe, for sm_80 and later.
//
// Rows are gathered as they load. Gate and up channels alternate, so one GEMM yields both and the epilogue
// multiplies them.
#pragma once

// CuTe's other headers need this one first.
#include <cute/tensor.hpp>
//
#include <algorithm>

#include "epilogue.cuh"
#include "row_loader.cuh"

namespace nibble {

template <class Gemm>
__global__ void __launch_bounds__(Gemm::kThreads) float_gemm_kernel(const __grid_constant__ NibbleGemm gemm) {
  extern __shared__ __align__(128) char float_shared[];
  follow_previous();
  const Tile tile = Gemm::Tiles::at(gemm, blockIdx.x);
  if (tile.rows > 0) Gemm::run(gemm, tile, float_shared);
}

template <class T, Smooth kSmooth, int kRows, int kChannels, int kStages>
class FloatGemm {
 public:
  using Tiles = Tiling<kRows, kChannels>;
  static constexpr int kThreads = 128;

  static constexpr int max_shared_bytes() {
    return std::max<int>(kStages * kStageBytes, kRows * kSumStride<kChannels> * sizeof(float));
  }

  static cudaError_t launch(const NibbleGemm& gemm, const Target& target) {
    return nibble::launch<float_gemm_kernel<FloatGemm>>(target, Tiles::count(gemm), kThreads, max_shared_bytes(), gemm);
  }

  __device__ __forceinline__ static void run(const NibbleGemm& gemm, const Tile& tile, char* shared) {
    const NibbleWeights& all = gemm.weights;
    const T* first =
        static_cast<const T*>(all.values) + (int64_t{tile.expert} * all.channels + tile.first_channel) * all.depth;
    const RowLoader<kChannels, kThreads> weights(first, all.depth, all.channels - tile.first_channel, threadIdx.x,
                                                 [](int channel) { return channel; });
    const auto inputs = input_loader<kRows, kThreads>(gemm, tile, threadIdx.x);
    const int steps = all.depth / kStageDepth;
    const auto load = [&](int step) {
      if (step < steps) {
        weights.load(shared_address(stage(shared, step)) + kWeightsAt, step);
        inputs.load(shared_address(stage(shared, step)), step);
      }
      cute::cp_async_fence();
    };

    auto sums = cute::partition_fragment_C(Mma{}, cute::Shape<cute::Int<kRows>, cute::Int<kChannels>>{});
    cute::clear(sums);
#pragma unroll 1
    for (int step = 1 - kStages; step < steps; ++step) {
      if (step >= 0) {
        cute::cp_async_wait<kStages - 2>();
        __syncthreads();
      }
      load(step + kStages - 1);
      if (step >= 0) multiply(stage(shared, step), sums);
    }

    const TileEpilogue<T, kSmooth, kChannels, kThreads> epilogue(gemm, tile);
    __syncthreads();
    auto spilled = cute::make_tensor(cute::make_smem_ptr(reinterpret_cast<float*>(shared)), SumLayout{});
    cute::copy(sums, Mma{}.get_slice(threadIdx.x).partition_C(spilled));
    __syncthreads();
    epilogue.finish(reinterpret_cast<float*>(shared));
  }

 private:
  using Element = std::conditional_t<kIsHalf<T>, cute::half_t, cute::bfloat16_t>;
  using Atom = std::conditional_t<kIsHalf<T>, cute::SM80_16x8x16_F32F16F16F32_TN, cute::SM80_16x8x16_F32BF16BF16F32_TN>;
  static constexpr int kWarpsDown = kRows >= 64 ? 2 : 1, kWarpsAcross = kThreads / 32 / kWarpsDown;
  using Mma = cute::TiledMMA<cute::MMA_Atom<Atom>,
                             cute::Layout<cute::Shape<cute::Int<kWarpsDown>, cute::Int<kWarpsAcross>, cute::_1>>,
                             cute::Tile<cute::Int<16 * kWarpsDown>, cute::Int<16 * kWarpsAcross>, cute::_16>>;
  using Ldmatrix = cute::Copy_Atom<cute::SM75_U32x4_LDSM_N, Element>;
  using SumLayout = cute::Layout<cute::Shape<cute::Int<kRows>, cute::Int<kChannels>>,
                                 cute::Stride<cute::Int<kSumStride<kChannels>>, cute::_1>>;

  static constexpr int kWeightsAt = kRows * kRowBytes, kStageBytes = (kRows + kChannels) * kRowBytes;

  __device__ static char* stage(char* shared, unsigned step) { return shared + step % kStages * kStageBytes; }

  // A stage's rows as RowLoader leaves them.
  template <int kCount>
  __device__ static auto operand(char* at) {
    using namespace cute;
    const auto eight_rows = composition(Swizzle<3, 3, 3>{}, Layout<Shape<_8, _64>, Stride<_64, _1>>{});
    return make_tensor(make_smem_ptr(reinterpret_cast<Element*>(at)),
                       tile_to_shape(eight_rows, Shape<Int<kCount>, _64>{}));
  }

  template <class Sums>
  __device__ __forceinline__ static void multiply(char* stage, Sums& sums) {
    using cute::_;
    const Mma mma;
    auto inputs = operand<kRows>(stage);
    auto weights = operand<kChannels>(stage + kWeightsAt);
    auto a = mma.get_slice(threadIdx.x).partition_fragment_A(inputs);
    auto b = mma.get_slice(threadIdx.x).partition_fragment_B(weights);
    const auto copy_a = cute::make_tiled_copy_A(Ldmatrix{}, mma);
    const auto copy_b = cute::make_tiled_copy_B(Ldmatrix{}, mma);
    const auto own_a = copy_a.get_slice(threadIdx.x);
    const auto own_b = copy_b.get_slice(threadIdx.x);
#pragma unroll
    for (int k = 0; k < kStageDepth / 16; ++k) {
      cute::copy(copy_a, own_a.partition_S(inputs)(_, _, k), own_a.retile_D(a)(_, _, k));
      cute::copy(copy_b, own_b.partition_S(weights)(_, _, k), own_b.retile_D(b)(_, _, k));
      cute::gemm(mma, a(_, _, k), b(_, _, k), sums);
    }
  }
};

}  // namespace nibble
