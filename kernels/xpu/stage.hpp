// Brings activations into the form that a GEMM reads: in the experts' order, since a 2D block load cannot gather rows,
// and in 16 bits or int8.
#pragma once

#include <cfloat>

#include "element.hpp"
#include "launch.hpp"

namespace nibble {

// A work-group takes a row, and a work-item a run of it at a time. A sub-group's runs make one int8 group.
struct Stage {
  static constexpr int kSubGroups = 8, kRegisters = 128;

  static void run(const NibbleStage& stage, const sycl::group<2>& group) {
    const int64_t row = group.get_group_id(0), source = stage.gather ? stage.gather[row] : row;
    const Source input{stage, source * stage.input_stride};
    const int first = static_cast<int>(group.get_local_linear_id()) * kRun;
    uint32_t exponent = 127;
    if (stage.row_scales && !stage.quantize) {
      exponent = sycl::reduce_over_group(group, scale_exponent(input, first), sycl::maximum<uint32_t>());
      if (first == 0) stage.row_scales[row] = sycl::bit_cast<float>(exponent << 23);
    }
    for (int column = first; column < stage.output_stride; column += kStride) {
      const int64_t index = row * stage.output_stride + column;
      if (stage.quantize) {
        quantize(stage, index, input.load(column));
      } else {
        narrow(stage, index, input.load(column) * sycl::bit_cast<float>((254 - exponent) << 23));
      }
    }
  }

 private:
  static constexpr int kRun = NIBBLE_INT8_GROUP / kLanes, kStride = kSubGroups * kLanes * kRun;
  using Run = Vector<float, kRun>;
  using Bits = Vector<uint16_t, kRun>;

  struct Source {
    const NibbleStage& stage;
    int64_t first;

    // Zero past the row's end.
    Run load(int column) const {
      const bool wide = stage.input_type == NIBBLE_F32;
      const char* memory = static_cast<const char*>(stage.input) + (first + column) * (wide ? 4 : 2);
      Run values = 0;
      if (column + kRun > stage.width || reinterpret_cast<uint64_t>(memory) % (wide ? sizeof(Run) : sizeof(Bits))) {
        NIBBLE_UNROLL
        for (int i = 0; i < kRun; ++i) {
          if (column + i < stage.width) values[i] = load_element(memory, stage.input_type, i);
        }
      } else if (wide) {
        values = *reinterpret_cast<const Run*>(memory);
      } else {
        const Bits bits = *reinterpret_cast<const Bits*>(memory);
        NIBBLE_UNROLL
        for (int i = 0; i < kRun; ++i) values[i] = from_16_bits(bits[i], stage.input_type);
      }
      return values;
    }
  };

  // Of the power of two that brings the largest finite value into [2^14, 2^15). f16 then keeps 11 significant bits of
  // every value down to 2^-28 of the largest.
  static uint32_t scale_exponent(const Source& input, int first) {
    uint32_t largest = 15;
    for (int column = first; column < input.stage.width; column += kStride) {
      const Run values = input.load(column);
      NIBBLE_UNROLL
      for (int i = 0; i < kRun; ++i) {
        const uint32_t own = sycl::bit_cast<uint32_t>(float{values[i]}) >> 23 & 255;
        if (own != 255) largest = sycl::max(largest, own);
      }
    }
    return largest - 14;
  }

  static void narrow(const NibbleStage& stage, int64_t index, const Run& values) {
    Bits bits;
    NIBBLE_UNROLL
    for (int i = 0; i < kRun; ++i) bits[i] = to_16_bits(values[i], stage.row_scales ? NIBBLE_F16 : stage.input_type);
    static_cast<Bits*>(stage.output)[index / kRun] = bits;
  }

  static void quantize(const NibbleStage& stage, int64_t index, const Run& values) {
    // Magnitudes order as their bits do, with NaN on top.
    uint32_t own = 0;
    NIBBLE_UNROLL
    for (int i = 0; i < kRun; ++i) own = sycl::max(own, sycl::bit_cast<uint32_t>(sycl::fabs(float{values[i]})));
    const float largest = sycl::bit_cast<float>(sycl::reduce_over_group(sub_group(), own, sycl::maximum<uint32_t>()));
    const float scale = sycl::fmax(largest / 127, FLT_MIN), inverse = 1 / scale;
    if (lane() == 0) stage.row_scales[index / NIBBLE_INT8_GROUP] = sycl::isfinite(largest) ? scale : NAN;
    Vector<uint8_t, kRun> codes;
    NIBBLE_UNROLL
    for (int i = 0; i < kRun; ++i) {
      // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
      codes[i] = sycl::bit_cast<uint32_t>(sycl::fma(float{values[i % 4 * 2 + i / 4]}, inverse, 12582912.0f));
    }
    static_cast<decltype(codes)*>(stage.output)[index / kRun] = codes;
  }
};

}  // namespace nibble
