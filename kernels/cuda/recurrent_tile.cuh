// A thread's part of a recurrence's state, while it goes token by token.
#pragma once

#include "recurrent_sequence.cuh"

namespace nibble {
namespace stepping {

using namespace recurrent;

// The most values of a block. A lane has kColumns key channels of each.
constexpr int kSide = kMaxKeySize, kColumns = kSide / 32;

// A warp has `kRows` values. If `kPlain`, the state is value-major, in aligned vectors; if not, they fill a Vec.
template <bool kPlain, int kRows>
class Tile {
 public:
  float values[kRows][kColumns] = {};
  const int column;

  __device__ __forceinline__ Tile(const NibbleRecurrence& r, const Sequence& sequence, int head, int row, int column)
      : column(column), r_(r), rows_(column < r.key_size ? min(kRows, r.value_size - row) : 0) {
    const auto first = [&](int64_t slot) {
      return ((slot * r.heads + head) * r.value_size * r.key_size + offset(row, column)) *
             (kPlain ? 4 : bytes_of(r.state_type));
    };
    past_ = static_cast<const char*>(r.past) + first(sequence.source);
    present_ = settled(static_cast<char*>(r.present) + first(sequence.target));
  }

  // It may be called early. With a key-major state it then waits for the previous launch.
  __device__ __forceinline__ void read() {
    if constexpr (kPlain) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if (i >= rows_) continue;
        const float4 four = load_early(reinterpret_cast<const float4*>(past_ + i * r_.key_size * 4));
        values[i][0] = four.x, values[i][1] = four.y, values[i][2] = four.z, values[i][3] = four.w;
      }
    } else {
      if (r_.key_major) return read_lines();
      for_each([&](int i, int j) { values[i][j] = __uint_as_float(fetch_early(past_, NIBBLE_F32, offset(i, j))); });
    }
  }

  __device__ __forceinline__ void update(float decay, const float (&changes)[kRows], const float (&key)[kColumns]) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int j = 0; j < kColumns; ++j) values[i][j] = decay * values[i][j] + changes[i] * key[j];
    }
  }

  __device__ __forceinline__ void write() const {
    if constexpr (kPlain) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        const float4 four{values[i][0], values[i][1], values[i][2], values[i][3]};
        if (i < rows_) store(reinterpret_cast<float4*>(present_ + i * r_.key_size * 4), four);
      }
    } else if (r_.key_major) {
#pragma unroll
      for (int j = 0; j < kColumns; ++j) {
        float line[kRows];
#pragma unroll
        for (int i = 0; i < kRows; ++i) line[i] = values[i][j];
        if (column + j < r_.key_size) put(present_, r_.state_type, offset(0, j), narrow(line, r_.state_type), rows_);
      }
    } else {
      for_each([&](int i, int j) { store_float(present_, NIBBLE_F32, offset(i, j), values[i][j]); });
    }
  }

 private:
  __device__ __forceinline__ int64_t offset(int64_t value, int64_t channel) const {
    return !kPlain && r_.key_major ? channel * r_.value_size + value : value * r_.key_size + channel;
  }

  __device__ __forceinline__ void read_lines() {
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {
      if (rows_ > 0 && column + j < r_.key_size) prefetch(past_, r_.state_type, offset(0, j));
    }
    follow_previous();
    Vec lines[kColumns];
#pragma unroll
    for (int j = 0; j < kColumns; ++j)
      lines[j] = fetch(past_, r_.state_type, offset(0, j), column + j < r_.key_size ? rows_ : 0);
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {
      float line[kRows];
      widen(lines[j], r_.state_type, line);
#pragma unroll
      for (int i = 0; i < kRows; ++i) values[i][j] = line[i];
    }
  }

  template <class Work>
  __device__ __forceinline__ void for_each(Work work) const {
#pragma unroll
    for (int index = 0; index < kRows * kColumns; ++index) {
      if (index % kRows < rows_ && column + index / kRows < r_.key_size) work(index % kRows, index / kRows);
    }
  }

  const NibbleRecurrence& r_;
  const int rows_;
  const char* past_;
  char* present_;
};

}  // namespace stepping
}  // namespace nibble
