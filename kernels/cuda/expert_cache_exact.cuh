// The CPU's f32 arithmetic, operation for operation: src/cpu/activation.rs is the original.
#pragma once

#include "decoder.cuh"
#include "expert_cache_ops.cuh"

namespace nibble {
namespace exact {

// A float whose every operation is rounded by itself, where nvcc would fuse a product with a sum.
struct Real {
  float value;
  __device__ constexpr Real(float value) : value(value) {}
};

__device__ __forceinline__ Real operator+(Real a, Real b) { return __fadd_rn(a.value, b.value); }
__device__ __forceinline__ Real operator-(Real a, Real b) { return __fsub_rn(a.value, b.value); }
__device__ __forceinline__ Real operator*(Real a, Real b) { return __fmul_rn(a.value, b.value); }
__device__ __forceinline__ Real operator/(Real a, Real b) { return __fdiv_rn(a.value, b.value); }

// Adding this leaves the nearest integer in the low bits.
constexpr float kRound = 3 << 22;

// These keep a NaN.
__device__ __forceinline__ Real at_most(Real x, float limit) { return x.value > limit ? limit : x.value; }
__device__ __forceinline__ Real at_least(Real x, float limit) { return x.value < limit ? limit : x.value; }

__device__ __forceinline__ Real exponential(Real power) {
  constexpr float kBias = kRound + 127, kLog2E = 1.4426950408889634;
  constexpr float kLn2High = 355.0 / 512, kLn2Low = 0.6931471805599453 - 355.0 / 512;
  const Real x = at_most(at_least(power, -88), 89), biased = x * kLog2E + kBias;
  const Real rest = x - (biased - kBias) * kLn2High - (biased - kBias) * kLn2Low;
  const Real tail = 1.f / 6 + rest * (1.f / 24 + rest * (1.f / 120 + rest * (1.f / 720)));
  return (1 + rest * (1 + rest * (0.5f + rest * tail))) * __uint_as_float(__float_as_uint(biased.value) << 23);
}

__device__ __forceinline__ Real apply(const NibbleActivation& activation, Real x) {
  constexpr float kGelu = -1.1283791670955126f * 1.4142135623730951f;
  if (activation.function == NIBBLE_IDENTITY) return x;
  if (activation.function == NIBBLE_RELU) return at_least(x, 0);
  if (activation.function == NIBBLE_RELU2) return at_least(x, 0) * at_least(x, 0);
  const Real power = activation.function == NIBBLE_SILU ? -activation.alpha * x : kGelu * (x + 0.044715f * x * x * x);
  return x / (1 + exponential(power));
}

__device__ __forceinline__ Real apply(const NibbleActivation& activation, Real gate, Real up) {
  const Real activated = at_most(apply(activation, at_most(gate, activation.gate_limit)), activation.activated_limit);
  return activated * (at_most(at_least(up, -activation.up_limit), activation.up_limit) + activation.beta);
}

}  // namespace exact
}  // namespace nibble
