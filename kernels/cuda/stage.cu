// Brings activations that a GEMM cannot read as they are (f32, ragged or unaligned) into its form.
#include "element.cuh"
#include "steps.cuh"

namespace nibble {
namespace {

constexpr int kThreads = 256;

// The power of two that brings the row's largest finite value into [2^14, 2^15). f16 then keeps 11 significant bits,
// as TF32 does, of every value down to 2^-28 of the largest.
__device__ float row_scale(const float* row, int width) {
  __shared__ uint32_t warp_exponents[kThreads / 32];
  uint32_t exponent = 15;
  for (int i = threadIdx.x; i < width; i += kThreads) {
    const uint32_t own = __float_as_uint(__ldcg(row + i)) >> 23 & 255;
    if (own != 255) exponent = max(exponent, own);
  }
  exponent = __reduce_max_sync(kAllLanes, exponent);
  if (threadIdx.x % 32 == 0) warp_exponents[threadIdx.x / 32] = exponent;
  __syncthreads();
  for (const uint32_t other : warp_exponents) exponent = max(exponent, other);
  return __uint_as_float((exponent - 14) << 23);
}

__global__ void __launch_bounds__(kThreads) stage_kernel(const NibbleStage stage) {
  follow_previous();
  const int64_t row = blockIdx.x;
  uint16_t* output = static_cast<uint16_t*>(stage.output) + row * stage.output_stride;
  if (stage.input_type == NIBBLE_F32) {
    const float* input = static_cast<const float*>(stage.input) + row * stage.input_stride;
    const float scale = row_scale(input, stage.width), inverse = 1 / scale;
    if (threadIdx.x == 0) stage.row_scales[row] = scale;
    for (int i = threadIdx.x; i < stage.output_stride; i += kThreads) {
      output[i] = i < stage.width ? __half_as_ushort(__float2half(__ldcg(input + i) * inverse)) : 0;
    }
  } else {
    const uint16_t* input = static_cast<const uint16_t*>(stage.input) + row * stage.input_stride;
    for (int i = threadIdx.x; i < stage.output_stride; i += kThreads)
      output[i] = i < stage.width ? __ldcg(input + i) : 0;
  }
}

}  // namespace

cudaError_t launch_stage(const NibbleStage& stage, const Target& target) {
  if (stage.quantize) return cudaErrorInvalidValue;
  return launch<stage_kernel>(target, stage.rows, kThreads, 0, stage);
}

}  // namespace nibble
