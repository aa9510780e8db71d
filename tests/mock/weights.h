// Reads the weight layout.
#ifndef NIBBLE_MOCK_WEIGHTS_H_
#define NIBBLE_MOCK_WEIGHTS_H_

#include "floats.h"
#include "simt.h"

// Only after its stand-in for CUDA.
#include "../../kernels/cuda/fp4.cuh"

namespace mock {

// `bits` is 16 for unquantized weights, here and below.
inline void check_weights(const NibbleWeights& weights, int bits, bool is_fp4) {
  REQUIRE(weights.experts >= 1);
  REQUIRE(weights.channels >= 16 && weights.channels % 16 == 0);
  REQUIRE(weights.depth >= 64 && weights.depth % 64 == 0);
  REQUIRE(!weights.prescaled || (bits != 16 && !weights.zeros && (is_fp4 || weights.group_shift >= 5)));
  REQUIRE(weights.prescaled || !is_fp4);
  if (bits == 16) {
    REQUIRE(!weights.scales && !weights.zeros);
  } else {
    REQUIRE(weights.group_shift >= 4 && weights.group_shift <= 30);
    REQUIRE(weights.groups == ((weights.depth - 1) >> weights.group_shift) + 1);
  }
}

class Weights {
 public:
  Weights(Memory& memory, const NibbleWeights& weights, int type, int bits, bool is_fp4)
      : shape_(weights), type_(type), bits_(bits), is_fp4_(is_fp4) {
    size_t channels = size_t{1} * weights.experts * weights.channels;
    values_ = memory.view<uint8_t>("weights.values", weights.values, channels * weights.depth * bits / 8);
    if (bits != 16) scales_ = memory.view<uint16_t>("weights.scales", weights.scales, channels * weights.groups);
    zeros_ = memory.view_or_null<uint8_t>("weights.zeros", weights.zeros, channels * weights.groups);
    multipliers_ = memory.view_or_null<float>("weights.multipliers", weights.multipliers, channels);
    biases_ = memory.view_or_null<float>("weights.biases", weights.biases, channels);
  }

  // Channels are numbered through all experts.
  void decode(size_t channel, float* out) const {
    for (int k = 0; k < shape_.depth; ++k) {
      out[k] = bits_ == 16 ? widen(type_, reinterpret_cast<const uint16_t*>(values_)[channel * shape_.depth + k])
                           : dequantize(channel, k);
    }
  }

  float multiplier(size_t channel) const { return multipliers_ ? multipliers_[channel] : 1; }
  float bias(size_t channel) const { return biases_ ? biases_[channel] : 0; }

 private:
  int code(size_t channel, int k) const {
    int lane = 4 * (channel % 16 / 2) + k % 8 / 2, step = k % 64 / 16;
    int is_d = channel % 2, plus_1 = k % 2, plus_8 = k % 16 / 8;
    size_t atom = channel / 16 * (shape_.depth / 64) + k / 64;
    if (bits_ == 4) return values_[atom * 512 + lane * 16 + step * 4 + 2 * plus_1 + plus_8] >> 4 * is_d & 15;
    return values_[(atom * 2 + step / 2) * 512 + lane * 16 + (2 * (step % 2) + plus_8) * 4 + 2 * is_d + plus_1];
  }

  // As the kernels' own code unpacks it, before the scale.
  float fp4(size_t channel, int k) const {
    size_t atom = channel / 16 * (shape_.depth / 64) + k / 64;
    int lane = 4 * (channel % 16 / 2) + k % 8 / 2, index = k % 16 / 8 * 2 + channel % 2;
    uint32_t word = reinterpret_cast<const uint32_t*>(values_)[(atom * 32 + lane) * 4 + k % 64 / 16];
    uint32_t pair = type_ == NIBBLE_BF16 ? nibble::fp4_pair<true>(word, index) : nibble::fp4_pair<false>(word, index);
    return widen(type_, pair >> k % 2 * 16);
  }

  // Rounded to T, as the operand of a tensor core is.
  float dequantize(size_t channel, int k) const {
    size_t group = (channel / 16 * shape_.groups + (k >> shape_.group_shift)) * 16 + channel % 16;
    int zero = zeros_ ? zeros_[group] : 1 << (bits_ - 1);
    float scale = widen(type_, scales_[group]);
    if (is_fp4_) return widen(type_, narrow(type_, fp4(channel, k) * scale));
    if (shape_.prescaled) scale *= widen(type_, 1) * (bits_ == 4 && channel % 2 ? 16 : 1);
    float weight = widen(type_, narrow(type_, (code(channel, k) - zero) * scale));
    REQUIRE(zero < 1 << bits_ && (std::isfinite(weight) || !std::isfinite(scale)));
    return weight;
  }

  NibbleWeights shape_;
  int type_;
  int bits_;
  bool is_fp4_;
  const uint8_t* values_;
  const uint16_t* scales_ = nullptr;
  const uint8_t* zeros_;
  const float* multipliers_;
  const float* biases_;
};

}  // namespace mock

#endif  // NIBBLE_MOCK_WEIGHTS_H_
