// Turns weights' `values` from the CPU's order (nibble_host.h) into the GPU's (nibble_kernels.h), and back.
//
// Both fall into the same pieces of 64 bytes: two neighbouring channels over 512 bytes of a strip in the CPU's order.
// So one thread converts a piece in its registers, with no help from others. Eight pieces in a row
// make up those 512 bytes, and belong in neighbouring lanes.
#pragma once

#include "system.cuh"

namespace nibble {

constexpr int kPieceWords = 16, kPieceBytes = 4 * kPieceWords;

// In the CPU's order: each line's word of both channels, or at 16 bits each depth's pair of values.
struct StripPiece {
  uint32_t words[kPieceWords];
};

// Between plain codes and those whose signs and magnitudes start at these bits of each half.
template <bool kSpreads>
__device__ __forceinline__ uint32_t move_codes(uint32_t word, const int (&signs)[4], const int (&magnitudes)[4]) {
  const auto field = [word](uint32_t mask, int plain, int spread) {
    const int from = kSpreads ? plain : spread, to = kSpreads ? spread : plain;
    return (to > from ? word << (to - from) : word >> (from - to)) & mask * 0x10001 << to;
  };
  uint32_t moved = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) moved |= field(1, 4 * i + 3, signs[i]) | field(7, 4 * i, magnitudes[i]);
  return moved;
}

// From a word of plain FP4 codes to the GPU's, or back.
template <bool kSpreads>
__device__ __forceinline__ uint32_t move_fp4_bits(uint32_t word, bool is_bf16) {
  return is_bf16 ? move_codes<kSpreads>(word, {15, 12, 13, 14}, {6, 3, 9, 0})
                 : move_codes<kSpreads>(word, {15, 7, 8, 0}, {9, 1, 12, 4});
}

// Reads and writes pieces, which are numbered from the start of any strip.
template <int kBits>
class StripOrder {
 public:
  // `depth` is padded, and `type` is T.
  __device__ StripOrder(int depth, bool is_fp4, int type) : depth_(depth), is_fp4_(is_fp4), type_(type) {}

  // The values may be in either memory.
  __device__ __forceinline__ StripPiece load_as_cpu(const void* values, int64_t index) const {
    const CpuUnit* const from = static_cast<const CpuUnit*>(values) + first_unit(index);
    CpuUnit units[kUnits];
#pragma unroll
    for (int i = 0; i < kUnits; ++i) units[i] = load_fresh(from + 8 * i);
    StripPiece piece;
    memcpy(piece.words, units, kPieceBytes);
    return piece;
  }

  __device__ __forceinline__ void store_as_cpu(void* values, int64_t index, const StripPiece& piece) const {
    CpuUnit* const to = static_cast<CpuUnit*>(values) + first_unit(index);
    CpuUnit units[kUnits];
    memcpy(units, piece.words, kPieceBytes);
#pragma unroll
    for (int i = 0; i < kUnits; ++i) store(to + 8 * i, units[i]);
  }

  __device__ __forceinline__ StripPiece load_as_gpu(const void* values, int64_t index) const {
    StripPiece piece;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint4 four = load(static_cast<const uint4*>(values) + vector_at(index, i));
      piece.words[word_at(i, 0)] = four.x, piece.words[word_at(i, 1)] = four.y;
      piece.words[word_at(i, 2)] = four.z, piece.words[word_at(i, 3)] = four.w;
    }
    if constexpr (kBits == 4) convert_fp4<false>(piece);
    swap<16>(piece);
    if constexpr (kBits == 4) swap<8>(piece), swap<4>(piece);
    return piece;
  }

  // Calls `emit` with the number of each of the piece's vectors, and with that vector.
  template <class Emit>
  __device__ __forceinline__ void emit_as_gpu(StripPiece piece, Emit emit) const {
    if constexpr (kBits == 4) swap<4>(piece), swap<8>(piece);
    swap<16>(piece);
    if constexpr (kBits == 4) convert_fp4<true>(piece);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto word = [&](int which) { return piece.words[word_at(i, which)]; };
      emit(i, uint4{word(0), word(1), word(2), word(3)});
    }
  }

  // Where the GPU has each of a piece's four vectors: those of four lanes, or two of each channel's row.
  __device__ int64_t vector_at(int64_t index, int vector) const {
    if constexpr (kBits != 16) return 4 * index + vector;
    const uint32_t steps = depth_ / 16, step = static_cast<uint32_t>(index >> 3);
    const int64_t channel = int64_t{step / steps} * 16 + (index & 7) * 2 + vector / 2;
    return (channel * steps + step % steps) * 2 + vector % 2;
  }

 private:
  // What a piece has in one place, in the CPU's order. Those of the other seven lie between one and the next.
  using CpuUnit = std::conditional_t<kBits == 16, uint32_t, uint64_t>;
  static constexpr int kUnits = kPieceBytes / sizeof(CpuUnit);

  __device__ static int64_t first_unit(int64_t index) { return (index >> 3) * (8 * kUnits) + (index & 7); }

  // Which word of a piece, after its swaps, is word `word` of such a vector.
  __device__ static constexpr int word_at(int vector, int word) {
    if (kBits == 16) return 8 * (vector % 2) + 2 * word + vector / 2;
    return 4 * word + (kBits == 8 ? vector : vector % 2 * 2 + vector / 2);
  }

  // In pairs of words, the odd fields of `kWidth` bits of the first change places with the even ones of the second.
  template <int kWidth>
  __device__ __forceinline__ static void swap(StripPiece& piece) {
    constexpr uint32_t kEven = 0xffffffff / ((1u << kWidth) + 1);
    constexpr int kDistance = kBits == 4 && kWidth > 4 ? 2 : 1;
#pragma unroll
    for (int i = 0; i < kPieceWords; ++i) {
      if (i & kDistance) continue;
      const uint32_t first = piece.words[i], second = piece.words[i + kDistance];
      piece.words[i] = (first & kEven) | (second << kWidth & ~kEven);
      piece.words[i + kDistance] = (first >> kWidth & kEven) | (second & ~kEven);
    }
  }

  template <bool kSpreads>
  __device__ __forceinline__ void convert_fp4(StripPiece& piece) const {
    if (!is_fp4_) return;
#pragma unroll
    for (uint32_t& word : piece.words) word = move_fp4_bits<kSpreads>(word, type_ == NIBBLE_BF16);
  }

  int depth_;
  bool is_fp4_;
  int type_;
};

// Calls `work` with 4, 8 or 16 as a compile-time constant.
template <class Work>
cudaError_t with_bits(int bits, Work work) {
  if (bits == 16) return work(std::integral_constant<int, 16>{});
  return bits == 8 ? work(std::integral_constant<int, 8>{}) : work(std::integral_constant<int, 4>{});
}

}  // namespace nibble
