// What the kernels of nibble_recurrent.h share.
#pragma once

#include "decoder.cuh"
#include "nibble_recurrent.h"
#include "vec.cuh"

namespace nibble {

cudaError_t launch_convolution(const NibbleConvolution& convolution, const Target& target);
cudaError_t launch_gated_norm(const NibbleGatedNorm& norm, const Target& target);
// The recurrence alone, by chunks.
cudaError_t launch_chunks(const NibbleRecurrence& recurrence, const Target& target);

namespace recurrent {

constexpr int kTaps = NIBBLE_MAX_TAPS, kMaxKeySize = NIBBLE_MAX_KEY_SIZE;
constexpr float kLog2E = 1.44269504f;

__device__ __forceinline__ float sigmoid(float x) { return __fdividef(1.0f, 1.0f + power_of_two(-kLog2E * x)); }

// The fast logarithm has an absolute error, so a series takes over where the result is small.
__device__ __forceinline__ float softplus(float x) {
  const float rest = power_of_two(-kLog2E * fabsf(x));
  const float series = rest * (1.0f - rest * (1.0f / 2 - rest * (1.0f / 3 - rest * (1.0f / 4 - rest / 5))));
  return fmaxf(x, 0.0f) + (rest < 1.0f / 8 ? series : fast_log(1.0f + rest));
}

__device__ __forceinline__ float gating(const NibbleGatedNorm& norm, float gate) {
  return sigmoid(gate) * (norm.sigmoid ? 1.0f : gate);
}

// As fetch_one(), for what is older than the previous launch.
__device__ __forceinline__ uint32_t fetch_early(const void* array, int type, int64_t index) {
  return type == NIBBLE_F32 ? load_early(static_cast<const uint32_t*>(array) + index)
                            : load_early(static_cast<const uint16_t*>(array) + index);
}

// Where a convolution's state holds the value from `age` tokens ago, which is at least 1.
__device__ __forceinline__ int64_t history_at(const NibbleConvolution& c, int64_t sequence, int age, int channel) {
  const int length = c.taps - 1, slot = length - age;
  return c.state_channels_last ? (sequence * length + slot) * c.channels + channel
                               : (sequence * c.channels + channel) * length + slot;
}

// What one head's decays and rates are made with.
class Gates {
 public:
  struct Inputs {
    uint32_t decay, rate;
  };

  // It may be early, as the past may.
  __device__ __forceinline__ Gates(const NibbleRecurrence& r, int head) : r_(r), head_(head) {
    if (r.decay_form == NIBBLE_DECAY_GIVEN) return;
    const float scale = load_early(r.scales + head);
    bias_ = load_early(r.biases + head);
    scale_ *= r.decay_form == NIBBLE_DECAY_SCALED ? scale : -power_of_two(kLog2E * scale);
  }

  __device__ __forceinline__ Inputs fetch(int64_t row) const {
    const NibbleByToken &decay = r_.decay, &rate = r_.rate;
    return {decay.data ? fetch_one(decay.data, r_.gate_type, row * decay.stride + head_) : 0,
            rate.data ? fetch_one(rate.data, r_.gate_type, row * rate.stride + (r_.shares_rate ? 0 : head_)) : 0};
  }

  __device__ __forceinline__ float log2_decay(const Inputs& inputs) const {
    const float x = to_float(inputs.decay, r_.gate_type);
    return scale_ * (r_.decay_form == NIBBLE_DECAY_GIVEN ? x : softplus(x + bias_));
  }

  __device__ __forceinline__ float rate(const Inputs& inputs) const {
    const float x = r_.rate.data ? to_float(inputs.rate, r_.gate_type) : 1.0f;
    return r_.rate_form == NIBBLE_RATE_GIVEN     ? x
           : r_.rate_form == NIBBLE_RATE_SIGMOID ? sigmoid(x)
                                                 : softplus(x + bias_);
  }

 private:
  const NibbleRecurrence& r_;
  int head_;
  float scale_ = kLog2E, bias_ = 0;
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
