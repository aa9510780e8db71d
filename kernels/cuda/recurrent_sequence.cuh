// Where a launch's sequences lie, and how blocks divide them. The host knows no packed sequence's length.
//
// `Launch` is a convolution or a recurrence. These may be early if its packing is older. Whatever the integers are,
// rows stay among the tokens, and slots in the pool.
#pragma once

#include "recurrent.cuh"

namespace nibble {
namespace recurrent {

struct Sequence {
  int64_t first_row;
  int tokens;
  int source, target;  // slots, or -1
};

// The row where a packed sequence starts. That of `batch` is the first of the padding.
template <class Launch>
__device__ __forceinline__ int bound_of(const Launch& l, int index) {
  return min(max(load_early(l.packing.cumulative + index), 0), l.tokens);
}

template <class Launch>
__device__ __forceinline__ int slot_of(const Launch& l, int index, int side) {
  if (!l.packing.states) return index;
  const int slot = load_early(l.packing.states + (2 * int64_t{index} + side));
  return static_cast<unsigned>(slot) < static_cast<unsigned>(l.packing.slots) ? slot : -1;
}

template <class Launch>
__device__ __forceinline__ Sequence sequence_at(const Launch& l, int index) {
  if (!l.packing.cumulative) return {int64_t{index} * l.tokens, l.tokens, index, index};
  const int start = bound_of(l, index), end = bound_of(l, index + 1);
  return {start, max(end - start, 0), slot_of(l, index, 0), slot_of(l, index, 1)};
}

// The first row of padding, or one past the tokens.
template <class Launch>
__device__ __forceinline__ int padding_of(const Launch& l) {
  return l.packing.cumulative ? bound_of(l, l.batch) : l.tokens;
}

// The last packed sequence that starts at `row` or before it. A whole warp must call it.
template <class Launch>
__device__ __forceinline__ int sequence_over(const Launch& l, int row) {
  const int lane = threadIdx.x % 32;
  int found = 0, bits = 0;
  while ((l.batch - 1) >> bits >= 32) bits += 5;
  for (; bits >= 0 && l.batch > 1; bits -= 5) {
    const int64_t index = found + (int64_t{lane} << bits);
    found += static_cast<int>(sum_over_lanes(lane > 0 && index < l.batch && bound_of(l, index) <= row, 32)) << bits;
  }
  return found;
}

// Each sequence is cut into pieces of `kLength` tokens, and has at least one.
//
// Packed sequences' first pieces have the first numbers. Later ones start at least kLength rows apart, so each has the
// number of the kLength rows in which it starts. Some numbers have no piece.
template <int kLength>
struct Piece {
  Sequence sequence;
  int start, tokens;

  // Of a sequence of all the launch's tokens.
  template <class Launch>
  static __host__ __device__ int most(const Launch& l) {
    return l.tokens == 0 ? 1 : (l.tokens - 1) / kLength + 1;
  }

  template <class Launch>
  static __host__ __device__ int64_t count(const Launch& l) {
    if (!l.packing.cumulative) return int64_t{l.batch} * most(l);
    return int64_t{l.batch} + (l.packing.is_decode ? 0 : most(l));
  }

  // That of the sequence at `index`, after `earlier` others.
  template <class Launch>
  static __device__ __forceinline__ int64_t number(const Launch& l, int index, const Sequence& sequence, int earlier) {
    if (!l.packing.cumulative) return int64_t{index} * most(l) + earlier;
    return earlier == 0 ? index : l.batch + sequence.first_row / kLength + earlier;
  }

  // A whole warp must call it. For a number without a piece, it gives a later one with no tokens.
  template <class Launch>
  static __device__ __forceinline__ Piece at(const Launch& l, int number) {
    if (!l.packing.cumulative) return of(sequence_at(l, number / most(l)), number % most(l));
    if (number < l.batch) return of(sequence_at(l, number), 0);
    const int row = (number - l.batch) * kLength;
    const Sequence sequence = sequence_at(l, sequence_over(l, row));
    const int before = row - static_cast<int>(sequence.first_row), earlier = (before - 1) / kLength + 1;
    return before > 0 && earlier <= (sequence.tokens - 1) / kLength ? of(sequence, earlier) : Piece{{}, kLength, 0};
  }

  static __device__ __forceinline__ Piece of(const Sequence& sequence, int earlier) {
    return {sequence, earlier * kLength, min(kLength, sequence.tokens - earlier * kLength)};
  }
};

}  // namespace recurrent
}  // namespace nibble
