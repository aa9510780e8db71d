// The way in from the C ABI: selects the device, and turns CUDA's errors into statuses.
#pragma once

#include <cstdio>

#include "driver.cuh"
#include "launch.cuh"
#include "nibble_kernels.h"

namespace nibble {

inline thread_local char last_error[512];

inline NibbleStatus report(const char* action, cudaError_t error) {
  if (error == cudaSuccess) return NIBBLE_OK;
  cudaGetLastError();  // Clears it, so that the session goes on after an allocation fails.
  std::snprintf(last_error, sizeof last_error, "%s: %s (%s)", action, cudaGetErrorString(error),
                cudaGetErrorName(error));
  return error == cudaErrorMemoryAllocation ? NIBBLE_OUT_OF_MEMORY : NIBBLE_FAILED;
}

// Runs `work` with `device` current, then gives the caller its own back. It goes by contexts: a new thread has none,
// which the driver's functions refuse, and returning to device 0 would create one on a GPU that nobody asked for.
// All of our memory and streams are in the device's primary context. One that the application made is never used,
// since the application may destroy it.
template <class Work>
NibbleStatus on_device(const char* action, int device, Work work) {
  static const auto get_context = driver_function<PFN_cuCtxGetCurrent_v4000>("cuCtxGetCurrent");
  static const auto set_context = driver_function<PFN_cuCtxSetCurrent_v4000>("cuCtxSetCurrent");
  static std::atomic<CUcontext> primaries[kMaxDevices];
  return report(action, [&] {
    if (device < 0 || device >= kMaxDevices || !get_context || !set_context) return cudaErrorInvalidDevice;
    CUcontext previous = nullptr, primary = nullptr;
    NIBBLE_TRY(as_runtime_error(get_context(&previous)));
    if (previous && previous == primaries[device].load(std::memory_order_relaxed)) return work();
    NIBBLE_TRY(cudaSetDevice(device));
    if (get_context(&primary) == CUDA_SUCCESS) primaries[device].store(primary, std::memory_order_relaxed);
    const cudaError_t error = work();
    // A thread without a context means device 0.
    const cudaError_t restored = previous || device != 0 ? as_runtime_error(set_context(previous)) : cudaSuccess;
    return error == cudaSuccess ? restored : error;
  }());
}

template <class Work>
NibbleStatus on_queue(const char* action, NibbleQueue queue, Work work) {
  const Target target{queue.device, static_cast<cudaStream_t>(queue.stream)};
  return on_device(action, queue.device, [&] { return work(target); });
}

}  // namespace nibble

// Defines the ABI's `nibble_<name>`, which calls `nibble::launch_<name>`. `action` starts an error's message.
#define NIBBLE_ENTRY(name, Arguments, action)                                                                  \
  NibbleStatus nibble_##name(NibbleQueue queue, const Arguments* arguments) {                                  \
    return nibble::on_queue(action, queue,                                                                     \
                            [&](nibble::Target target) { return nibble::launch_##name(*arguments, target); }); \
  }
