// All that the decoder's kernels take from CUDA. tests/mock/simt.h stands in for this file, by defining its guard, and
// so runs those kernels on the host. Keep logic out of here: the emulation does not test it.
#ifndef NIBBLE_SIMT_CUH_
#define NIBBLE_SIMT_CUH_

#include "element.cuh"
#include "launch.cuh"

namespace nibble {

// Every access to global memory goes through these two.
template <class T>
__device__ __forceinline__ T load(const T* from) {
  return __ldcg(from);
}

template <class T>
__device__ __forceinline__ void store(T* to, const T& value) {
  *to = value;
}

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

}  // namespace nibble

#endif  // NIBBLE_SIMT_CUH_
