// What the kernels of nibble_recurrent.h share.
#pragma once

#include "decoder.cuh"
#include "nibble_recurrent.h"
#include "vec.cuh"

namespace nibble {

// It leaves out sequences of fewer than `shortest` tokens.
cudaError_t launch_convolution(const NibbleConvolution& convolution, const Target& target, int shortest = 0);
cudaError_t launch_gated_norm(const NibbleGatedNorm& norm, const Target& target);
// The recurrence alone, by chunks, for the sequences of more than one token.
cudaError_t launch_chunks(const NibbleRecurrence& recurrence, const Target& target);

namespace recurrent {

constexpr int kTaps = NIBBLE_MAX_TAPS, kMaxKeySize = NIBBLE_MAX_KEY_SIZE;
constexpr float kLog2E = 1.44269504f;

__device__ __forceinline__ float sigmoid(float x) { return __fdividef(1.0f, 1.0f + power_of_two(-kLog2E * x)); }

// The fast logarithm has an absolute error, so a series takes over where the result is small.
__device__ __forceinline__ float softplus(float x) {
  const float rest = power_of_two(-kLog2E * fabsf(x));
  const float series = rest * (1.0f - rest * (1.0f / 2 - rest * (1.0f / 3 - rest * (1.0f / 4 - rest * (1.0f / 5)))));
  return fmaxf(x, 0.0f) + (rest < 1.0f / 8 ? series : fast_log(1.0f + rest));
}

__device__ __forceinline__ float gating(const NibbleGatedNorm& norm, float gate) {
  return sigmoid(gate) * (norm.sigmoid ? 1.0f : gate);
}

// Tensor cores drop the bits that TF32 lacks. This factor undoes that on average, for a third of to_tf32()'s work.
__device__ __forceinline__ uint32_t for_tf32(float value) { return __float_as_uint(value * 1.000352f); }

inline bool is_aligned(const NibbleByToken& array, int type) {
  return (reinterpret_cast<uintptr_t>(array.data) | array.stride * bytes_of(type)) % 16 == 0;
}

// As fetch(), for a whole vector of such an array.
template <int kType>
__device__ __forceinline__ Vec fetch_aligned(const void* array, int64_t index) {
  const uint4* from = reinterpret_cast<const uint4*>(static_cast<const char*>(array) + index * bytes_of(kType));
  const uint4 low = load(from), high = kType == NIBBLE_F32 ? load(from + 1) : uint4{};
  return {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
}

// As fetch_one(), for what is older than the previous launch.
__device__ __forceinline__ uint32_t fetch_early(const void* array, int type, int64_t index) {
  return type == NIBBLE_F32 ? load_early(static_cast<const uint32_t*>(array) + index)
                            : load_early(static_cast<const uint16_t*>(array) + index);
}

// What one head's decays and rates are made with.
class Gates {
 public:
  // It may be early, as the past may.
  __device__ __forceinline__ Gates(const NibbleRecurrence& r, int head) : r_(r) {
    if (r.decay_form == NIBBLE_DECAY_GIVEN) return;
    scale_ = load_early(r.scales + head), bias_ = load_early(r.biases + head);
  }

  __device__ __forceinline__ float log2_decay(uint32_t bits) const {
    const float x = to_float(bits, r_.gate_type);
    if (r_.decay_form == NIBBLE_DECAY_GIVEN) return kLog2E * x;
    return kLog2E * (r_.decay_form == NIBBLE_DECAY_SCALED ? scale_ : -power_of_two(kLog2E * scale_)) *
           softplus(x + bias_);
  }

  __device__ __forceinline__ float rate(uint32_t bits) const {
    const float x = r_.rate.data ? to_float(bits, r_.gate_type) : 1.0f;
    if (r_.rate_form == NIBBLE_RATE_SOFTPLUS) return softplus(x + bias_);
    return r_.rate_form == NIBBLE_RATE_GIVEN ? x : sigmoid(x);
  }

 private:
  const NibbleRecurrence& r_;
  float scale_ = 0, bias_ = 0;
};

// What a query or a key is multiplied by, given the sum of its squares.
__device__ __forceinline__ float query_factor(const NibbleRecurrence& r, float squares) {
  return r.epsilon > 0 ? r.scale * rsqrtf(squares + r.epsilon) : r.scale;
}

__device__ __forceinline__ float key_factor(const NibbleRecurrence& r, float squares) {
  return r.epsilon > 0 ? r.key_scale * rsqrtf(squares + r.epsilon) : 1.0f;
}

}  // namespace recurrent
}  // namespace nibble
