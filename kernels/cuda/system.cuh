// All that kernels take from CUDA to share pinned memory with a running host. tests/mock/system.h stands in for this
// file, by defining its guard.
#ifndef NIBBLE_SYSTEM_CUH_
#define NIBBLE_SYSTEM_CUH_

#include "simt.cuh"

namespace nibble {

// No cache answers, so this sees what the host has written since the last read.
template <class T>
__device__ __forceinline__ T load_fresh(const T* from) {
  return __ldcv(from);
}

// One write, which the host sees whole and soon.
template <class T>
__device__ __forceinline__ void signal_host(T* to, T value) {
  *static_cast<volatile T*>(to) = value;
}

// The host sees the block's writes from before its last barrier sooner than this thread's next ones.
__device__ __forceinline__ void fence_for_host() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

// Holds the stream until the host has cleared a word. No kernel runs meanwhile, so there is no time limit.
inline cudaError_t wait_until_cleared(const Target& target, const uint32_t* word) {
  static const auto wait = driver_function<PFN_cuStreamWaitValue32_v11070>("cuStreamWaitValue32");
  if (!wait) return cudaErrorNotSupported;
  return as_runtime_error(wait(target.stream, reinterpret_cast<CUdeviceptr>(word), 0, CU_STREAM_WAIT_VALUE_EQ));
}

}  // namespace nibble

#endif  // NIBBLE_SYSTEM_CUH_
