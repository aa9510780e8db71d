// From a sub-group's sums to the output: scales, bias, activation and gate, then the store.
#pragma once

#include "element.hpp"
#include "tile.hpp"

namespace nibble {

// Unlike fmin and fmax, these keep a NaN.
inline float at_most(float value, float limit) { return value > limit ? limit : value; }
inline float at_least(float value, float limit) { return value < limit ? limit : value; }

inline void activate(const NibbleActivation& activation, Fragment& values) {
  const int function = activation.function;
  if (function == NIBBLE_RELU || function == NIBBLE_RELU2) {
    NIBBLE_UNROLL
    for (int i = 0; i < kFragmentRows; ++i) {
      const float x = at_least(values[i], 0);
      values[i] = function == NIBBLE_RELU2 ? x * x : x;
    }
  } else if (function != NIBBLE_IDENTITY) {
    // SiLU and GELU are both x * sigmoid(x * (linear + cubic * x^2)).
    const bool gelu = function == NIBBLE_GELU;
    const float linear = gelu ? 1.5957691216f : activation.alpha, cubic = gelu ? 0.0713548163f : 0;
    NIBBLE_UNROLL
    for (int i = 0; i < kFragmentRows; ++i) {
      const float x = values[i], power = -1.4426950409f * x * (linear + cubic * x * x);
      values[i] = x * sycl::native::recip(1 + sycl::native::exp2(power));
    }
  }
}

// Leaves the products in `gates`.
inline void activate(const NibbleActivation& activation, Fragment& gates, const Fragment& ups) {
  NIBBLE_UNROLL
  for (int i = 0; i < kFragmentRows; ++i) gates[i] = at_most(gates[i], activation.gate_limit);
  activate(activation, gates);
  NIBBLE_UNROLL
  for (int i = 0; i < kFragmentRows; ++i) {
    const float up = at_most(at_least(ups[i], -activation.up_limit), activation.up_limit);
    gates[i] = at_most(gates[i], activation.activated_limit) * (up + activation.beta);
  }
}

// Stores by blocks where the output is a legal surface, as scratch always is, and else an element at a time.
class Output {
 public:
  Output(const NibbleGemm& gemm, int end_row)
      : array_(gemm.output), type_(gemm.output_type), stride_(gemm.output_stride), end_row_(end_row) {
    row_bytes_ = stride_ * (type_ == NIBBLE_F32 ? 4 : 2);
    is_surface_ = reinterpret_cast<uint64_t>(array_) % 64 == 0 && row_bytes_ % 16 == 0 && row_bytes_ >= 64 &&
                  row_bytes_ <= 1 << 24;
  }

  void store(int row, int column, Fragment values) const {
    const Surface surface{array_, row_bytes_, end_row_, row_bytes_};
    if (!is_surface_) {
      const int rows = column + lane() < stride_ ? sycl::min(kFragmentRows, end_row_ - row) : 0;
#pragma nounroll
      for (int i = 0; i < rows; ++i) {
        store_element(array_, type_, int64_t{row + i} * stride_ + column + lane(), values[0]);
        values = values.s12345670;
      }
    } else if (type_ == NIBBLE_F32) {
      Block<cute::XE_STORE_2D<32, kFragmentRows, kLanes>>(surface).copy<uint32_t>(column, row, values);
    } else {
      Vector<uint16_t, kFragmentRows> bits;
      NIBBLE_UNROLL
      for (int i = 0; i < kFragmentRows; ++i) bits[i] = to_16_bits(values[i], type_);
      Block<cute::XE_STORE_2D<16, kFragmentRows, kLanes>>(surface).copy<uint16_t>(column, row, bits);
    }
  }

 private:
  void* array_;
  int type_, stride_, end_row_, row_bytes_;
  bool is_surface_;
};

// `row_scales` may be null. With a gate, even strips hold gates and odd ones their ups.
template <class Tiling>
void finish(const NibbleGemm& gemm, const Place<Tiling>& place, const float* row_scales, typename Tiling::Sums& sums) {
  const Output output(gemm, place.end_row);
  float multipliers[Tiling::kStrips], biases[Tiling::kStrips];
  NIBBLE_UNROLL
  for (int strip = 0; strip < Tiling::kStrips; ++strip) {
    const int64_t channel = (place.first_strip + strip) * kLanes + lane();
    multipliers[strip] = gemm.weights.multipliers ? gemm.weights.multipliers[channel] : 1;
    biases[strip] = gemm.weights.biases ? gemm.weights.biases[channel] : 0;
  }
  NIBBLE_UNROLL
  for (int fragment = 0; fragment < Tiling::kFragments; ++fragment) {
    const int row = place.first_row + fragment * kFragmentRows;
    if (row >= place.end_row) continue;
    const float lanes_scale = row_scales ? row_scales[sycl::min(row + lane(), place.end_row - 1)] : 1;
    Fragment scales;
    NIBBLE_UNROLL
    for (int i = 0; i < kFragmentRows; ++i) scales[i] = sycl::group_broadcast(sub_group(), lanes_scale, i);
    NIBBLE_UNROLL
    for (int strip = 0; strip < Tiling::kStrips; strip += 2) {
      Fragment even = sums[strip][fragment] * (scales * multipliers[strip]) + biases[strip];
      Fragment odd = sums[strip + 1][fragment] * (scales * multipliers[strip + 1]) + biases[strip + 1];
      const int channel = place.first_channel + strip * kLanes;
      if (gemm.activation.gated) {
        activate(gemm.activation, even, odd);
      } else {
        activate(gemm.activation, even);
        activate(gemm.activation, odd);
        output.store(row, channel + kLanes, odd);
      }
      output.store(row, gemm.activation.gated ? channel / 2 : channel, even);
    }
  }
}

}  // namespace nibble
