// The sm_90a instructions that the Hopper kernels are built from. Include it only where they exist.
#pragma once

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include <cuda.h>

#include <cute/arch/mma_sm90_gmma.hpp>
#include <utility>

#include "element.cuh"
#include "row_loader.cuh"

namespace nibble {

class Barrier {
 public:
  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }

  __device__ void arrive_if(bool wanted) {
    asm volatile(
        "{\n.reg .pred p;\nsetp.ne.b32 p, %1, 0;\n@p mbarrier.arrive.shared::cta.b64 _, [%0];\n}" ::"r"(address()),
        "r"(int{wanted})
        : "memory");
  }

  // Arrives, and holds the phase open until TMA has delivered that many more bytes.
  __device__ void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes) : "memory");
  }

  // Arrives once this thread's cp.async copies have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address()) : "memory");
  }

  __device__ void wait(int parity) {
    asm volatile(
        "{\n.reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again;\n}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  // Has TMA copy the box of `map` whose corner is at (column, row).
  __device__ void copy_box(void* to, const CUtensorMap& map, int column, int row, Eviction eviction) {
    asm volatile(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
        "[%0], [%1, {%3, %4}], [%2], %5;" ::"r"(shared_address(to)),
        "l"(&map), "r"(address()), "r"(column), "r"(row), "l"(static_cast<uint64_t>(eviction))
        : "memory");
  }

 private:
  __device__ uint32_t address() const { return shared_address(&state_); }

  uint64_t state_;
};

__device__ __forceinline__ void publish_barriers() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

__device__ __forceinline__ void prefetch(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// Waits for the cluster's threads that have not exited.
__device__ __forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive.aligned;\nbarrier.cluster.wait.aligned;" ::: "memory");
}

// Writes four floats where `to` lies in the shared memory of the cluster's first block.
__device__ __forceinline__ void store_in_first_block(void* to, const float* values) {
  asm volatile(
      "{\n.reg .b32 there;\nmapa.shared::cluster.u32 there, %0, 0;\nst.shared::cluster.v4.f32 [there], {%1, %2, %3, "
      "%4};\n}" ::"r"(shared_address(to)),
      "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3])
      : "memory");
}

template <int kCount>
__device__ __forceinline__ void give_up_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ __forceinline__ void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

// wgmma's name for rows of 128 swizzled bytes, in groups of eight. Adding 2 moves it 16 along the depth.
__device__ __forceinline__ uint64_t rows_descriptor(const void* rows) {
  constexpr uint64_t kSwizzle128 = uint64_t{1} << 62, kGroupStride = uint64_t{1024 / 16} << 32, kUnusedStride = 1 << 16;
  return kSwizzle128 | kGroupStride | kUnusedStride | (shared_address(rows) & 0x3ffff) / 16;
}

// Keeps the compiler from moving these registers' reads or writes across this point.
template <class Registers>
__device__ __forceinline__ void fence(Registers& registers) {
  if constexpr (std::is_array_v<Registers>) {
#pragma unroll
    for (auto& part : registers) fence(part);
  } else {
    cute::warpgroup_fence_operand(registers);
  }
}

// Transposes the 8 x 8 matrix of 16-bit elements of which lane 4g + t holds row g, columns 2t and 2t + 1.
__device__ __forceinline__ uint32_t transposed(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

// A predicated store. Written as an `if`, each one of a long run would become a branch.
template <class Value>
__device__ __forceinline__ void store_if(bool wanted, void* to, Value value) {
#define NIBBLE_STORE_IF(type, constraint, bits)                                                                  \
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, %0, 0;\n@p st.global." type " [%1], %2;\n}" ::"r"(int{wanted}), \
               "l"(to), constraint(bits))
  if constexpr (sizeof value == 2) NIBBLE_STORE_IF("b16", "h", bit_cast<uint16_t>(value));
  if constexpr (sizeof value == 4) NIBBLE_STORE_IF("b32", "r", bit_cast<uint32_t>(value));
  if constexpr (sizeof value == 8) NIBBLE_STORE_IF("b64", "l", bit_cast<uint64_t>(value));
#undef NIBBLE_STORE_IF
}

namespace gmma = cute::SM90::GMMA;

// CuTe's wgmma atom for 64 channels, from registers, times `kRows` rows.
template <class T, int kRows>
struct Wgmma;

// clang-format off
#define NIBBLE_WGMMAS(n) \
  template <> struct Wgmma<__half, n> : gmma::MMA_64x##n##x16_F32F16F16_RS<gmma::Major::K, gmma::Major::K> {}; \
  template <> struct Wgmma<__nv_bfloat16, n> : gmma::MMA_64x##n##x16_F32BF16BF16_RS<gmma::Major::K, gmma::Major::K> {};
NIBBLE_WGMMAS(16) NIBBLE_WGMMAS(32) NIBBLE_WGMMAS(48) NIBBLE_WGMMAS(64) NIBBLE_WGMMAS(80) NIBBLE_WGMMAS(96)
NIBBLE_WGMMAS(112) NIBBLE_WGMMAS(128) NIBBLE_WGMMAS(144) NIBBLE_WGMMAS(160) NIBBLE_WGMMAS(192) NIBBLE_WGMMAS(224)
NIBBLE_WGMMAS(256)
#undef NIBBLE_WGMMAS

template <class Atom, class Sum, size_t... kIndex>
__device__ __forceinline__ void spread(const uint32_t (&a)[4], uint64_t b, Sum* sums, bool add, std::index_sequence<kIndex...>) {
  // clang-format on
  Atom::fma(a[0], a[1], a[2], a[3], b, sums[kIndex]..., add ? gmma::ScaleOut::One : gmma::ScaleOut::Zero);
}

// Starts one step's products, which are added to the first `kRows / 2` of `sums` or replace them.
template <class T, int kRows, class Sum>
__device__ __forceinline__ void wgmma(const uint32_t (&a)[4], uint64_t b, Sum* sums, bool add = true) {
  spread<Wgmma<T, kRows>>(a, b, sums, add, std::make_index_sequence<kRows / 2>{});
}

}  // namespace nibble
