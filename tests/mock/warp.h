// The instructions of kernels/cuda/simt.cuh that feed and run tensor cores, with the layouts that PTX gives them.
// Lane 4g + t is thread t of group g.
#ifndef NIBBLE_MOCK_WARP_H_
#define NIBBLE_MOCK_WARP_H_

#include "floats.h"
#include "grid.h"

namespace mock {
namespace {

struct MatrixLoad {
  const uint8_t* row;
  uint32_t* words;
};

// Lanes 8m to 8m + 7 name the rows of matrix m, which has 8 by 8 elements of 16 bits.
template <bool kTransposed>
void run_matrix_load(void* const (&lanes)[kLanes]) {
  uint16_t rows[kLanes][8];
  for (int lane = 0; lane < kLanes; ++lane) std::memcpy(rows[lane], static_cast<MatrixLoad*>(lanes[lane])->row, 16);
  for (int lane = 0; lane < kLanes; ++lane) {
    const int g = lane / 4, t = lane % 4;
    for (int m = 0; m < 4; ++m) {
      const auto at = [&](int i) -> uint32_t { return kTransposed ? rows[8 * m + i][g] : rows[8 * m + g][i]; };
      static_cast<MatrixLoad*>(lanes[lane])->words[m] = at(2 * t) | at(2 * t + 1) << 16;
    }
  }
}

struct Multiplication {
  float* sums;
  const uint32_t* left;
  uint32_t right[2];
};

// m16n8k16, or m16n8k8 for TF32, which ignores the lowest 13 bits.
template <int kType>
void run_multiplication(void* const (&lanes)[kLanes]) {
  constexpr int kPerWord = kType == NIBBLE_F32 ? 1 : 2, kDepth = 8 * kPerWord;
  const auto element = [](uint32_t word, int i) {
    return kType == NIBBLE_F32 ? bit_cast<float>(word & ~0x1fffu) : widen(kType, word >> 16 * i);
  };
  float left[16][kDepth], right[kDepth][8], products[16][8] = {};
  for (int lane = 0; lane < kLanes; ++lane) {
    const Multiplication& operands = *static_cast<Multiplication*>(lanes[lane]);
    for (int i = 0; i < kPerWord; ++i) {
      const int g = lane / 4, k = lane % 4 * kPerWord + i;
      for (int w = 0; w < 4; ++w) left[g + w % 2 * 8][k + w / 2 * kDepth / 2] = element(operands.left[w], i);
      for (int w = 0; w < 2; ++w) right[k + w * kDepth / 2][g] = element(operands.right[w], i);
    }
  }
  static const int lost_depth = setting("NIBBLE_MOCK_FAULTY_TENSOR_CORES", 0) != 0;
  for (int row = 0; row < 16; ++row) {
    for (int k = lost_depth; k < kDepth; ++k) {
      for (int column = 0; column < 8; ++column) products[row][column] += left[row][k] * right[k][column];
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    float* sums = static_cast<Multiplication*>(lanes[lane])->sums;
    for (int i = 0; i < 4; ++i) sums[i] += products[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
  }
}

}  // namespace
}  // namespace mock

namespace nibble {
namespace {

template <bool kTransposed = false>
void load_matrices(uint32_t (&words)[4], int row_at, int line = __builtin_LINE()) {
  mock::MatrixLoad operands{mock::Grid::get().shared(row_at, 16), words};
  mock::Grid::get().meet({mock::run_matrix_load<kTransposed>, line}, &operands);
}

template <int kType>
void multiply_add(float (&sums)[4], const uint32_t (&left)[4], uint32_t right0, uint32_t right1,
                  int line = __builtin_LINE()) {
  mock::Multiplication operands{sums, left, {right0, right1}};
  mock::Grid::get().meet({mock::run_multiplication<kType>, line}, &operands);
}

inline uint32_t __ballot_sync(unsigned mask, bool is_set, int line = __builtin_LINE()) {
  REQUIRE(mask == 0xffffffff);
  uint32_t bits = is_set;
  const mock::Collective gather = [](void* const(&lanes)[mock::kLanes]) {
    uint32_t all = 0;
    for (int lane = 0; lane < mock::kLanes; ++lane) all |= *static_cast<uint32_t*>(lanes[lane]) << lane;
    for (void* lane : lanes) *static_cast<uint32_t*>(lane) = all;
  };
  mock::Grid::get().meet({gather, line}, &bits);
  return bits;
}

inline uint32_t to_tf32(float value) {
  const uint32_t bits = mock::bit_cast<uint32_t>(value);
  return std::isnan(value) ? 0x7fffe000 : (bits + 0x1000) & ~0x1fffu;
}

// The destination is spoiled at once, and filled only by the wait.
[[gnu::noinline]] inline void start_copy(int to, const void* from, bool readable) {
  mock::Grid& grid = mock::Grid::get();
  mock::AsyncCopy copy{grid.shared(to, 16), {}, grid.thread->committed_groups};
  const uint8_t* source = grid.thread->has_followed ? grid.global(from, 16) : grid.early(from, 16);
  if (readable) std::memcpy(copy.bytes, source, 16);
  std::memset(copy.to, 0xff, 16);
  grid.thread->copies.push_back(copy);
}

inline void commit_copies() { ++mock::Grid::get().thread->committed_groups; }

template <int kGroupsLeft>
void await_copies() {
  mock::Thread& thread = *mock::Grid::get().thread;
  auto copy = thread.copies.begin();
  for (; copy != thread.copies.end() && copy->group < thread.committed_groups - kGroupsLeft; ++copy) {
    std::memcpy(copy->to, copy->bytes, 16);
  }
  thread.copies.erase(thread.copies.begin(), copy);
}

}  // namespace
}  // namespace nibble

#endif  // NIBBLE_MOCK_WARP_H_
