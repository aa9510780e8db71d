// Launches kernels so that, from Hopper on, each starts while the one before it ends.
//
// Every kernel calls follow_previous() before it writes what the previous launch may touch, or reads what that may
// write. It lets the next kernel start only then, so whatever is older than the previous launch may be read at once.
// Such early reads go past the L1 cache (__ldcg), which overlapping kernels share.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <climits>
#include <cstdint>

#define NIBBLE_TRY(call)                                                         \
  do {                                                                           \
    if (const cudaError_t error_ = (call); error_ != cudaSuccess) return error_; \
  } while (false)

namespace nibble {

constexpr int kMaxDevices = 64;
constexpr unsigned kAllLanes = 0xffffffff;

// A stream of the current device.
struct Target {
  int device;
  cudaStream_t stream;
};

template <class Int>
__host__ __device__ constexpr Int ceil_div(Int a, int b) {
  return (a + b - 1) / b;
}

__device__ __forceinline__ void follow_previous() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;\ngriddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Lets the next kernel start before this one has followed, so that it can load its weights sooner. The caller must
// know that the next one's early reads touch nothing that the previous launch writes.
__device__ __forceinline__ void release_next() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Raises the kernel's shared memory limit, and says whether the code that this device runs can overlap.
inline cudaError_t prepare(const void* kernel, int device, bool& overlaps) {
  cudaFuncAttributes attributes;
  int max_shared = 0;
  NIBBLE_TRY(cudaFuncGetAttributes(&attributes, kernel));
  NIBBLE_TRY(cudaDeviceGetAttribute(&max_shared, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  max_shared -= static_cast<int>(attributes.sharedSizeBytes);
  NIBBLE_TRY(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, max_shared));
  overlaps = attributes.ptxVersion >= 90;
  // Two kernels share a multiprocessor only if they divide its memory between cache and shared alike.
  return cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared);
}

template <auto kKernel, int kClusterBlocks = 1, class... Arguments>
cudaError_t launch(const Target& target, int64_t blocks, int threads, int shared_bytes, const Arguments&... arguments) {
  enum State : int { kUnprepared, kSerial, kOverlapping };
  static std::atomic<State> states[kMaxDevices];
  if (blocks > INT_MAX) return cudaErrorInvalidConfiguration;
  State state = states[target.device].load(std::memory_order_acquire);
  if (state == kUnprepared) {
    bool overlaps = false;
    NIBBLE_TRY(prepare(reinterpret_cast<const void*>(kKernel), target.device, overlaps));
    state = overlaps ? kOverlapping : kSerial;
    states[target.device].store(state, std::memory_order_release);
  }
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {kClusterBlocks, 1, 1};
  cudaLaunchConfig_t config{};
  config.gridDim = static_cast<unsigned>(blocks);
  config.blockDim = threads;
  config.dynamicSmemBytes = shared_bytes;
  config.stream = target.stream;
  config.attrs = attributes;
  config.numAttrs = kClusterBlocks > 1 ? 2 : state == kOverlapping;
  return cudaLaunchKernelEx(&config, kKernel, arguments...);
}

}  // namespace nibble
