// Brings activations that a GEMM cannot read as they are (f32, ragged or unaligned) into its form, or
// quantizes them to int8.
#include <cfloat>

#include "activation.cuh"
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

// Sixteen elements of a row, as zero past its end.
template <class T>
__device__ __forceinline__ void load_run(const T* row, int column, int width, float (&values)[16]) {
  alignas(16) T run[16];
  if (column + 16 <= width && reinterpret_cast<uintptr_t>(row + column) % 16 == 0) {
#pragma unroll
    for (int i = 0; i < sizeof run / 16; ++i)
      reinterpret_cast<uint4*>(run)[i] = __ldcg(reinterpret_cast<const uint4*>(row + column) + i);
  } else {
#pragma unroll
    for (int i = 0; i < 16; ++i) run[i] = column + i < width ? __ldcg(row + column + i) : T{};
  }
#pragma unroll
  for (int i = 0; i < 16; ++i) values[i] = static_cast<float>(run[i]);
}

// A thread takes 16 elements, so eight neighbouring lanes hold a group.
template <class T>
__global__ void __launch_bounds__(kThreads) quantize_kernel(const NibbleStage stage) {
  constexpr int kLanesPerGroup = NIBBLE_INT8_GROUP / 16;
  follow_previous();
  const unsigned runs_per_row = stage.output_stride / 16, run = blockIdx.x * kThreads + threadIdx.x;
  const bool real = run / runs_per_row < stage.rows;
  float values[16];
  load_run(static_cast<const T*>(stage.input) + int64_t{run / runs_per_row} * stage.input_stride,
           run % runs_per_row * 16, real ? stage.width : 0, values);
  float largest = 0;
#pragma unroll
  for (const float value : values) largest = at_least(largest, fabsf(value));
#pragma unroll
  for (int distance = 1; distance < kLanesPerGroup; distance *= 2) {
    largest = at_least(largest, __shfl_xor_sync(kAllLanes, largest, distance));
  }
  if (!real) return;
  const float scale = fmaxf(largest / 127, FLT_MIN), inverse = 1 / scale;
  if (run % kLanesPerGroup == 0) stage.row_scales[run / kLanesPerGroup] = isfinite(largest) ? scale : NAN;
  // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
  const auto code = [&](int i) { return __float_as_uint(fmaf(values[i], inverse, 12582912.0f)); };
  const auto word = [&](int k) {
    return __byte_perm(__byte_perm(code(k), code(k + 8), 0x40), __byte_perm(code(k + 1), code(k + 9), 0x40), 0x5410);
  };
  static_cast<uint4*>(stage.output)[run] = {word(0), word(2), word(4), word(6)};
}

template <class T>
cudaError_t launch_quantize(const NibbleStage& stage, const Target& target) {
  const int64_t runs = int64_t{stage.rows} * stage.output_stride / 16;
  if (runs > INT_MAX) return cudaErrorInvalidConfiguration;
  return launch<quantize_kernel<T>>(target, ceil_div(runs, kThreads), kThreads, 0, stage);
}

}  // namespace

cudaError_t launch_stage(const NibbleStage& stage, const Target& target) {
  if (!stage.quantize) return launch<stage_kernel>(target, stage.rows, kThreads, 0, stage);
  if (stage.input_type == NIBBLE_F32) return launch_quantize<float>(stage, target);
  return stage.input_type == NIBBLE_F16 ? launch_quantize<__half>(stage, target)
                                        : launch_quantize<__nv_bfloat16>(stage, target);
}

}  // namespace nibble
