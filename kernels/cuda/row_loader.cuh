// Asynchronous copies from global to shared memory.
#pragma once

#include <cute/arch/copy_sm80.hpp>

#include "pinned.cuh"
#include "tile.cuh"

namespace nibble {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Copies 16 bytes, or writes zeros without reading where `readable` is false.
__device__ __forceinline__ void copy_async(uint32_t to, const void* from, bool readable = true) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(readable ? 16 : 0));
}

// The same with an eviction policy, on Hopper. `to` must not be a sum with a term that is the same across the warp:
// ptxas 13.0 then puts that term in the policy's place, and the instruction is illegal.
__device__ __forceinline__ void copy_async(uint32_t to, const void* from, Eviction eviction) {
#if __CUDA_ARCH__ == 900
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "l"(static_cast<uint64_t>(eviction)));
#else
  copy_async(to, from);
#endif
}

// `pointer + count * bytes`, in the form that costs a main loop the fewest instructions.
__device__ __forceinline__ const char* advanced(const char* pointer, unsigned count, unsigned bytes) {
  asm("mad.wide.u32 %0, %1, %2, %0;" : "+l"(pointer) : "r"(count), "r"(bytes));
  return pointer;
}

// Where a stage keeps 16-byte chunk `chunk` of a row. It is the 128-byte swizzle, which spares ldmatrix and wgmma
// any bank conflict.
__device__ __forceinline__ int swizzled(unsigned row, unsigned chunk) {
  return row * kRowBytes + (chunk ^ row % 8) * 16;
}

// `kThreads` threads copy up to `kRows` rows of a 16-bit matrix, a stage at a time. The other rows of the stage keep
// what they held: a row's sums depend on no other row, and theirs are never stored.
template <int kRows, int kThreads>
class RowLoader {
 public:
  // `source(i)` is the matrix row that becomes row i. Depths from `stride` on read as zero.
  template <class Source>
  __device__ RowLoader(const void* matrix, int stride, int rows, unsigned thread, Source source)
      : base_(pinned(static_cast<const char*>(matrix) + thread % 8 * 16)),
        stride_bytes_(stride * 2),
        readable_steps_(pinned(ceil_div(stride - static_cast<int>(thread % 8) * 8, kStageDepth))) {
#pragma unroll
    for (int i = 0; i < kSwizzles; ++i) targets_[i] = pinned(swizzled(thread / 8 + i * kRowsPerPass, thread % 8));
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = thread / 8 + pass * kRowsPerPass;
      sources_[pass] = row < rows ? source(row) : -1;
      if constexpr (kHoldsRows) rows_[pass] = pinned(base_ + int64_t{sources_[pass]} * stride_bytes_);
    }
  }

  __device__ void load(uint32_t stage, int step) const {
    const char* const first = base_ + static_cast<unsigned>(step * kRowBytes);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const uint32_t to = stage + targets_[pass % kSwizzles] + (pass - pass % kSwizzles) * kRowsPerPass * kRowBytes;
      const char* from =
          kHoldsRows ? advanced(rows_[pass], step, kRowBytes) : first + int64_t{sources_[pass]} * stride_bytes_;
      if (sources_[pass] >= 0) copy_async(to, from, step < readable_steps_);
    }
  }

 private:
  static constexpr int kRowsPerPass = kThreads / 8;
  static constexpr int kPasses = ceil_div(kRows, kRowsPerPass);
  // The swizzle repeats every eight rows.
  static constexpr int kSwizzles = ceil_div(8, kRowsPerPass);
  // Whether there are registers for each row's address.
  static constexpr bool kHoldsRows = kPasses <= 2;

  const char* base_;
  const char* rows_[kPasses];
  int stride_bytes_, readable_steps_;
  int targets_[kSwizzles];
  int sources_[kPasses];
};

// The loader of a tile's activations.
template <int kRows, int kThreads>
__device__ __forceinline__ RowLoader<kRows, kThreads> input_loader(const NibbleGemm& gemm, const Tile& tile,
                                                                   int thread) {
  return {gemm.input, gemm.input_stride, tile.rows, static_cast<unsigned>(thread),
          [&](int row) { return input_row(gemm, tile.row(row)); }};
}

}  // namespace nibble
