// The activations and their gate, on f32 values in registers.
#pragma once

#include "nibble_kernels.h"

namespace nibble {

// The smooth functions that a kernel is compiled with.
enum class Smooth { kSilu, kGelu, kEither };

// Unlike fminf and fmaxf, these keep a NaN.
__device__ __forceinline__ float at_most(float value, float limit) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
  return value;
}
__device__ __forceinline__ float at_least(float value, float limit) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(limit));
  return value;
}

template <Smooth kSmooth, int kCount>
__device__ __forceinline__ void activate(const NibbleActivation& activation, float (&values)[kCount]) {
  const int function = activation.function;
  if (function == NIBBLE_IDENTITY) return;
  if (function == NIBBLE_RELU || function == NIBBLE_RELU2) {
#pragma unroll
    for (float& x : values) x = at_least(x, 0), x *= function == NIBBLE_RELU2 ? x : 1;
    return;
  }
  // Both are x * sigmoid(x * (linear + cubic * x^2)). The exponential is taken to base 2.
  constexpr float kToBase2 = -1.4426950409f;
  const bool gelu = kSmooth == Smooth::kEither ? function == NIBBLE_GELU : kSmooth == Smooth::kGelu;
  const float linear = kToBase2 * (gelu ? 1.5957691216f : activation.alpha),
              cubic = gelu ? kToBase2 * 0.0713548163f : 0;
#pragma unroll
  for (float& x : values) {
    float power = x * (kSmooth == Smooth::kSilu ? linear : linear + cubic * x * x), sigmoid;
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(power));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(1 + power));
    x *= sigmoid;
  }
}

// Leaves the gated products in `gates`.
template <Smooth kSmooth, int kCount>
__device__ __forceinline__ void activate(const NibbleActivation& activation, float (&gates)[kCount],
                                         const float (&ups)[kCount]) {
#pragma unroll
  for (float& gate : gates) gate = at_most(gate, activation.gate_limit);
  activate<kSmooth>(activation, gates);
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    const float up = at_most(at_least(ups[i], -activation.up_limit), activation.up_limit);
    gates[i] = at_most(gates[i], activation.activated_limit) * (up + activation.beta);
  }
}

}  // namespace nibble
