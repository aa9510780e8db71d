// All that the decoder's kernels take from CUDA. tests/mock/simt.h stands in for this file, by defining its guard, and
// so runs those kernels on the host. Keep logic out of here: the emulation does not test it.
#ifndef NIBBLE_SIMT_CUH_
#define NIBBLE_SIMT_CUH_

#include "element.cuh"
#include "entry.cuh"
#include "launch.cuh"

namespace nibble {

// Every access to global memory goes through these.
template <class T>
__device__ __forceinline__ T load(const T* from) {
  return __ldcg(from);
}

template <class T>
__device__ __forceinline__ void store(T* to, const T& value) {
  *to = value;
}

// The compiler may take a plain store of these apart.
__device__ __forceinline__ void store(float4* to, const float4& value) { __stcg(to, value); }

// Adds one to a counter, which starts again from zero at `period`. Gives what it was.
__device__ __forceinline__ uint32_t count_up(uint32_t* counter, uint32_t period) {
  return atomicInc(counter, period - 1);
}

// For what is older than the previous launch. It may come before follow_previous().
template <class T>
__device__ __forceinline__ T load_early(const T* from) {
  return __ldcg(from);
}

// For what the previous launch neither reads nor writes. It too may come before follow_previous().
template <class T>
__device__ __forceinline__ void store_early(T* to, const T& value) {
  *to = value;
}

// Brings a line into the L2 cache. All writes go through that cache, so this too may come first.
__device__ __forceinline__ void prefetch(const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); }

// The block's dynamic shared memory, by byte offset.
template <class T>
__device__ __forceinline__ T& shared(int offset) {
  extern __shared__ __align__(128) char shared_bytes[];
  return *reinterpret_cast<T*>(shared_bytes + offset);
}

// Two values rounded to a 16-bit type.
__device__ __forceinline__ uint32_t to_pair(float low, float high, int type) {
  return type == NIBBLE_F16 ? round_pair<__half>(low, high) : round_pair<__nv_bfloat16>(low, high);
}

__device__ __forceinline__ float power_of_two(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

// Makes the compiler find an address here, and not where it is first used.
template <class T>
__device__ __forceinline__ T* settled(T* address) {
  asm volatile("" : "+l"(address));
  return address;
}

__device__ __forceinline__ float fast_log(float value) { return __logf(value); }

__device__ __forceinline__ uint32_t to_tf32(float value) {
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value));
  return bits;
}

__device__ __forceinline__ uint32_t address_of_shared(int offset) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(&shared<char>(0))) + offset;
}

// Copies 16 bytes to shared memory, or writes zeros there unless `readable`. It may be early, as load_early().
__device__ __forceinline__ void start_copy(int to, const void* from, bool readable) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address_of_shared(to)), "l"(from),
               "r"(readable ? 16 : 0)
               : "memory");
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for this thread's copies, but for those of the latest groups.
template <int kGroupsLeft>
__device__ __forceinline__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kGroupsLeft) : "memory");
}

// Four matrices of eight 16-byte rows. Each lane names one row in shared memory.
template <bool kTransposed = false>
__device__ __forceinline__ void load_matrices(uint32_t (&words)[4], int row_at) {
#define NIBBLE_LOAD(form)                                                                 \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])           \
               : "r"(address_of_shared(row_at))                                           \
               : "memory")
  if constexpr (kTransposed) NIBBLE_LOAD(".trans");
  if constexpr (!kTransposed) NIBBLE_LOAD("");
#undef NIBBLE_LOAD
}

// 16 by 8 sums, over 32 bytes of depth.
template <int kType>
__device__ __forceinline__ void multiply_add(float (&sums)[4], const uint32_t (&left)[4], uint32_t right0,
                                             uint32_t right1) {
#define NIBBLE_MULTIPLY(shape, type)                                             \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type           \
               ".f32 "                                                           \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])      \
               : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(right0), "r"(right1))
  if constexpr (kType == NIBBLE_F32) NIBBLE_MULTIPLY("m16n8k8", "tf32");
  if constexpr (kType == NIBBLE_F16) NIBBLE_MULTIPLY("m16n8k16", "f16");
  if constexpr (kType == NIBBLE_BF16) NIBBLE_MULTIPLY("m16n8k16", "bf16");
#undef NIBBLE_MULTIPLY
}

}  // namespace nibble

#endif  // NIBBLE_SIMT_CUH_
