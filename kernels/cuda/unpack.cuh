// Turns packed codes into tensor-core operands, in registers. nibble_kernels.h gives the layout.
#pragma once

#include "element.cuh"
#include "fp4.cuh"
#include "pinned.cuh"
#include "tile.cuh"

namespace nibble {

// Only the Hopper kernels take unquantized weights as a code.
enum class Code { kInt4, kInt8, kFp4, kFloat };

template <Code kCode>
constexpr int kCodeBits = kCode == Code::kFloat  ? 16
                          : kCode == Code::kInt8 ? 8
                                                 : 4;

constexpr int kStripChannels = 16;
// A strip's share of one stage: its codes, and the scales and zero points of at most four groups.
template <int kBits>
constexpr int kAtomBytes = 128 * kBits;
constexpr int kGroupScaleBytes = 32, kGroupZeroBytes = 16, kMaxGroups = 4;

__host__ __device__ inline int groups_per_stage(const NibbleWeights& weights) {
  const int whole = kStageDepth >> weights.group_shift;
  return whole > 0 ? whole : 1;
}

// What a main loop is compiled for. Weights that are not prescaled have a scale, and perhaps a zero point, for each
// half of a stage or, in groups of 16, for each of its four steps.
enum class Unpacking { kPrescaled, kByHalves, kBySteps };

__device__ __forceinline__ bool has_short_groups(const NibbleWeights& weights) { return weights.group_shift < 5; }

// A lane's codes of one atom.
template <int kBits>
struct Codes {
  uint32_t words[kBits];

  // A step's codes at the depths k and k + 1 or, in its second `half`, at k + 8 and k + 9.
  __device__ uint32_t word(int step, int half) const {
    return kBits == 4 ? words[step] >> 8 * half : words[(2 * step + half) % kBits];
  }

  __device__ void load(const char* atom, int lane) {
#pragma unroll
    for (int part = 0; part < kBits / 4; ++part) {
      const uint4 loaded = reinterpret_cast<const uint4*>(atom)[part * 32 + lane];
      words[4 * part] = loaded.x, words[4 * part + 1] = loaded.y;
      words[4 * part + 2] = loaded.z, words[4 * part + 3] = loaded.w;
    }
  }
};

// Unpacks one group of a lane's two channels. A code is masked into the mantissa of a float whose unit in that place
// is 1. Subtracting the same float built from the zero point leaves (code - zero) exactly, so the product with the
// scale is the only rounding.
template <class T, int kBits>
class Unpacker {
 public:
  // `scales` holds two of T, and `zeros` comes from biased().
  __device__ Unpacker(uint32_t scales, uint32_t zeros) : scales_(bit_cast<Pair>(scales)), zeros_(zeros) {}

  // Two zero points of a byte each, in the form that is subtracted.
  __device__ static uint32_t biased(uint32_t zeros) {
    if constexpr (!kIsHalf<T>) return kBits == 4 ? __byte_perm(zeros, kBfloat, 0x5150) : zeros;
    const uint32_t pair = __byte_perm(zeros, kHalfBit0, 0x5150);
    return kBits == 4 ? bit_cast<uint32_t>(__hadd2(bit_cast<Pair>(pair), bit_cast<Pair>(uint32_t{kOddToBit4}))) : pair;
  }

  // The A fragment of one 16-deep step.
  __device__ void unpack(const Codes<kBits>& codes, int step, uint32_t (&fragment)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int channel = i % 2;
      const uint32_t word = codes.word(step, i / 2);
      const T scale = channel ? scales_.y : scales_.x;
      fragment[i] = bit_cast<uint32_t>(__hmul2(centered(word, channel), Pair{scale, scale}));
    }
  }

 private:
  using Pair = nibble::Pair<T>;
  // 1024 and 64 in f16, whose bits 0 and 4 are worth 1; 128 in bf16; 2^23 in f32.
  static constexpr uint32_t kHalfBit0 = 0x64006400, kHalfBit4 = 0x54005400, kBfloat = 0x43004300, kFloat = 0x4b000000;
  // 0 and 64 - 1024 in f16.
  static constexpr uint32_t kOddToBit4 = 0xe3800000;

  // (word & mask) | bits, which the compiler would make two instructions.
  __device__ static uint32_t insert(uint32_t word, uint32_t mask, uint32_t bits) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(bits));
    return word;
  }

  __device__ Pair centered(uint32_t word, int channel) const {
    uint32_t codes;
    if constexpr (kBits == 4 && kIsHalf<T>) {
      codes = channel ? insert(word, 0x00f000f0, kHalfBit4) : insert(word, 0x000f000f, kHalfBit0);
    } else if constexpr (kBits == 4) {
      codes = insert(word >> (4 * channel), 0x000f000f, kBfloat);
    } else if constexpr (kIsHalf<T>) {
      codes = __byte_perm(word, kHalfBit0, channel ? 0x5352 : 0x5150);
    } else {
      // bf16 has no room for eight bits beside the leading one, but holds their difference: go through f32.
      const auto difference = [&](int byte) {
        const float code = __uint_as_float(__byte_perm(word, kFloat, 0x7440 + byte));
        return __float_as_uint(code - __uint_as_float(__byte_perm(zeros_, kFloat, 0x7440 + channel)));
      };
      return bit_cast<Pair>(__byte_perm(difference(2 * channel), difference(2 * channel + 1), 0x7632));
    }
    const T zero = channel ? bit_cast<Pair>(zeros_).y : bit_cast<Pair>(zeros_).x;
    return __hsub2(bit_cast<Pair>(codes), Pair{zero, zero});
  }

  Pair scales_;
  uint32_t zeros_;
};

// The same for prescaled scales. A code that is masked where it lies is a subnormal, which one multiply-add both scales
// and centres. The offset is the scale times a power of two, so here too there is one rounding.
template <class T, int kBits>
class PrescaledUnpacker {
 public:
  __device__ explicit PrescaledUnpacker(uint32_t scales)
      : scales_(bit_cast<Pair<T>>(scales)), offsets_(__hmul2(scales_, bit_cast<Pair<T>>(uint32_t{kMinusMidpoints}))) {}

  __device__ void unpack(const Codes<kBits>& codes, int step, uint32_t (&fragment)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int channel = i % 2;
      const uint32_t word = codes.word(step, i / 2);
      const uint32_t masked =
          kBits == 4 ? word & 0x000f000f << 4 * channel : __byte_perm(word, 0, channel ? 0x4342 : 0x4140);
      const T scale = channel ? scales_.y : scales_.x, offset = channel ? offsets_.y : offsets_.x;
      fragment[i] =
          bit_cast<uint32_t>(__hfma2(bit_cast<Pair<T>>(masked), Pair<T>{scale, scale}, Pair<T>{offset, offset}));
    }
  }

 private:
  static constexpr uint32_t kMinusMidpoints = kBits == 4 ? 0x80808008 : 0x80808080;

  Pair<T> scales_, offsets_;
};

// The same for FP4, whose scales are always prescaled. Each product is exact.
template <class T>
class Fp4Unpacker {
 public:
  __device__ explicit Fp4Unpacker(uint32_t scales) : scales_(bit_cast<Pair<T>>(scales)) {}

  __device__ void unpack(const Codes<4>& codes, int step, uint32_t (&fragment)[4]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Pair<T> values = bit_cast<Pair<T>>(fp4_pair<!kIsHalf<T>>(codes.words[step], i));
      const T scale = i % 2 ? scales_.y : scales_.x;
      fragment[i] = bit_cast<uint32_t>(__hmul2(values, Pair<T>{scale, scale}));
    }
  }

 private:
  Pair<T> scales_;
};

// A warp's `kStrips` neighbouring atoms of a stage, in which each strip has room for so many groups' scales and zeros.
template <class T, Code kCode, int kStrips, Unpacking kUnpacking>
class Atoms {
  static constexpr int kBits = kCodeBits<kCode>;
  static constexpr uint32_t kMidpoints = 0x0101 << (kBits - 1);
  using General = Unpacker<T, kBits>;

 public:
  __device__ Atoms(const NibbleWeights& weights, unsigned lane, int scale_stride, int zero_stride)
      : lane_(lane),
        scale_stride_(scale_stride),
        zero_stride_(zero_stride),
        group_shift_(weights.group_shift),
        has_zeros_(weights.zeros),
        words_{pinned(lane / 4 * 4), pinned(group(2) * kGroupScaleBytes + lane / 4 * 4)} {
#pragma unroll
    for (int i = 0; i < kStrips; ++i) half_zeros_[0][i] = half_zeros_[1][i] = General::biased(kMidpoints);
  }

  __device__ __forceinline__ void load(const char* codes, const char* scales, const char* zeros) {
    scales_ = scales, zeros_ = zeros;
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      codes_[i].load(codes + i * kAtomBytes<kBits>, lane_);
      half_scales_[0][i] = scales_at(i, 0);
      half_scales_[1][i] = scales_at(i, 2);
    }
    if (kUnpacking == Unpacking::kByHalves && has_zeros_) {
#pragma unroll
      for (int i = 0; i < 2 * kStrips; ++i) half_zeros_[i % 2][i / 2] = General::biased(zeros_at(i / 2, i % 2 * 2));
    }
  }

  // Each strip's A fragment of one 16-deep step.
  __device__ __forceinline__ void unpack(int step, uint32_t (&fragments)[kStrips][4]) const {
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      if constexpr (kCode == Code::kFp4) {
        Fp4Unpacker<T>(step_scales(i, step)).unpack(codes_[i], step, fragments[i]);
      } else if constexpr (kUnpacking == Unpacking::kPrescaled) {
        PrescaledUnpacker<T, kBits>(half_scales_[step / 2][i]).unpack(codes_[i], step, fragments[i]);
      } else if constexpr (kUnpacking == Unpacking::kByHalves) {
        General(half_scales_[step / 2][i], half_zeros_[step / 2][i]).unpack(codes_[i], step, fragments[i]);
      } else {
        const uint32_t zeros = General::biased(has_zeros_ ? zeros_at(i, step) : kMidpoints);
        General(step_scales(i, step), zeros).unpack(codes_[i], step, fragments[i]);
      }
    }
  }

 private:
  __device__ int group(int step) const { return kUnpacking == Unpacking::kBySteps ? step : step * 16 >> group_shift_; }
  // Of the lane's two scales among a strip's, in bytes. Its zero points are half as far in.
  __device__ unsigned word(int step) const {
    return step % 2 == 0 ? words_[step / 2] : words_[0] + group(step) * kGroupScaleBytes;
  }
  __device__ uint32_t scales_at(int strip, int step) const {
    return *reinterpret_cast<const uint32_t*>(scales_ + strip * scale_stride_ * kGroupScaleBytes + word(step));
  }
  __device__ uint32_t zeros_at(int strip, int step) const {
    return *reinterpret_cast<const uint16_t*>(zeros_ + strip * zero_stride_ * kGroupZeroBytes + word(step) / 2);
  }

  // For groups that may be as short as a step.
  __device__ __forceinline__ uint32_t step_scales(int strip, int step) const {
    return step % 2 == 0 ? half_scales_[step / 2][strip] : scales_at(strip, step);
  }

  unsigned lane_;
  int scale_stride_, zero_stride_, group_shift_;
  bool has_zeros_;
  unsigned words_[2];
  const char *scales_, *zeros_;
  Codes<kBits> codes_[kStrips];
  uint32_t half_scales_[2][kStrips], half_zeros_[2][kStrips];  // those of steps 0 and 2
};

}  // namespace nibble
