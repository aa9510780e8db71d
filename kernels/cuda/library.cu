// The C ABI: devices, memory, streams, recordings, and the launches of the quantized operators.
#include <cstdio>
#include <cstring>

#include "architectures.h"
#include "entry.cuh"
#include "nibble_decoder.h"
#include "nibble_host.h"
#include "nibble_memory.h"
#include "recording.cuh"
#include "registry.cuh"
#include "steps.cuh"

#define NIBBLE_QUOTED(words) #words
#define NIBBLE_TEXT_OF(macro) NIBBLE_QUOTED(macro)

namespace nibble {
namespace {

NibbleStatus require_driver_for_ptx(const NibbleDeviceInfo& info) {
  int driver = 0;
  if (const cudaError_t error = cudaDriverGetVersion(&driver)) return report("finding the driver's version", error);
  if (driver_compiles_ptx(driver, CUDART_VERSION)) return NIBBLE_OK;
  std::snprintf(last_error, sizeof last_error,
                "the kernel library has only PTX for %s, from CUDA %d.%d, and the driver compiles that of up to %d.%d: "
                "update the driver, or build with NIBBLE_CUDA_ARCHS=sm_%d",
                info.name, CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10, driver / 1000, driver % 1000 / 10,
                info.capability);
  return NIBBLE_FAILED;
}

}  // namespace
}  // namespace nibble

using namespace nibble;

int32_t nibble_abi_version(void) { return NIBBLE_ABI_VERSION; }

const char* nibble_last_error(void) { return last_error; }

NibbleStatus nibble_device_count(int32_t* count) { return report("listing CUDA devices", cudaGetDeviceCount(count)); }

NibbleStatus nibble_device_info(int32_t device, NibbleDeviceInfo* info) {
  cudaDeviceProp properties{};
  const cudaError_t error = cudaGetDeviceProperties(&properties, device);
  std::snprintf(info->name, sizeof info->name, "%s", properties.name);
  info->memory_bytes = properties.totalGlobalMem;
  info->capability = properties.major * 10 + properties.minor;
  info->multiprocessors = properties.multiProcessorCount;
  info->shared_bytes_per_block = static_cast<int32_t>(properties.sharedMemPerBlockOptin);
  info->shared_bytes_per_multiprocessor = static_cast<int32_t>(properties.sharedMemPerMultiprocessor);
  // From the build's list, since asking the driver would create a context on every GPU.
  const Fit fit = best_fit(NIBBLE_TEXT_OF(NIBBLE_ARCHITECTURES), info->capability);
  info->has_kernels = fit != Fit::kNone;
  if (error != cudaSuccess) return report("describing a CUDA device", error);
  return fit == Fit::kPtx ? require_driver_for_ptx(*info) : NIBBLE_OK;
}

NibbleStatus nibble_current_device(int32_t* device) { return report("finding the current GPU", cudaGetDevice(device)); }

NibbleStatus nibble_allocate(int32_t device, size_t bytes, void** pointer) {
  return on_device("allocating GPU memory", device, [&] { return cudaMalloc(pointer, bytes); });
}

NibbleStatus nibble_free(int32_t device, void* pointer) {
  return on_device("freeing GPU memory", device, [&] { return free_between_recordings(device, pointer); });
}

NibbleStatus nibble_allocate_pinned(int32_t device, size_t bytes, void** pointer) {
  return on_device("pinning host memory", device, [&] { return cudaHostAlloc(pointer, bytes, cudaHostAllocMapped); });
}

NibbleStatus nibble_pin(int32_t device, void* pointer, size_t bytes) {
  void* on_gpu = nullptr;
  const NibbleStatus status = on_device("pinning host memory", device, [&] {
    NIBBLE_TRY(cudaHostRegister(pointer, bytes, cudaHostRegisterMapped));
    if (cudaHostGetDevicePointer(&on_gpu, pointer, 0) == cudaSuccess && on_gpu == pointer) return cudaSuccess;
    return unpin_between_recordings(device, pointer);
  });
  if (status != NIBBLE_OK || on_gpu == pointer) return status;
  return report("pinning host memory, which this driver cannot map at its own address", cudaErrorNotSupported);
}

NibbleStatus nibble_unpin(int32_t device, void* pointer) {
  return on_device("unpinning host memory", device, [&] { return unpin_between_recordings(device, pointer); });
}

NibbleStatus nibble_free_bytes(int32_t device, size_t* bytes) {
  size_t total = 0;
  return on_device("measuring GPU memory", device, [&] { return cudaMemGetInfo(bytes, &total); });
}

NibbleStatus nibble_stream_create(int32_t device, void** stream) {
  return on_device("creating a stream", device, [&] {
    return cudaStreamCreateWithFlags(reinterpret_cast<cudaStream_t*>(stream), cudaStreamNonBlocking);
  });
}

NibbleStatus nibble_stream_synchronize(NibbleQueue queue) {
  return on_queue("waiting for the GPU", queue, [](Target target) { return cudaStreamSynchronize(target.stream); });
}

NibbleStatus nibble_stream_sleep(NibbleQueue queue) {
  return on_queue("waiting for the GPU", queue, [](Target target) {
    cudaEvent_t event;
    NIBBLE_TRY(cudaEventCreateWithFlags(&event, cudaEventDisableTiming | cudaEventBlockingSync));
    cudaError_t error = cudaEventRecord(event, target.stream);
    if (error == cudaSuccess) error = cudaEventSynchronize(event);
    cudaEventDestroy(event);
    return error;
  });
}

NibbleStatus nibble_stream_follow(NibbleQueue queue, void* leader_stream) {
  return on_queue("ordering two streams", queue, [&](Target target) {
    cudaEvent_t event;
    NIBBLE_TRY(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    cudaError_t error = cudaEventRecord(event, static_cast<cudaStream_t>(leader_stream));
    if (error == cudaSuccess) error = cudaStreamWaitEvent(target.stream, event);
    cudaEventDestroy(event);  // The driver keeps it for as long as the wait needs it.
    return error;
  });
}

NibbleStatus nibble_copy(NibbleQueue queue, void* to, const void* from, size_t bytes) {
  return on_queue("copying", queue,
                  [&](Target target) { return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, target.stream); });
}

NibbleStatus nibble_find_kernel(const char* name, int32_t* kernel) {
  for (*kernel = 0; *kernel < kKernelCount; ++*kernel) {
    if (std::strcmp(kKernels[*kernel].name, name) == 0) return NIBBLE_OK;
  }
  return report(name, cudaErrorSymbolNotFound);
}

NIBBLE_ENTRY(stage, NibbleStage, "staging rows")
NIBBLE_ENTRY(route, NibbleRoute, "routing")
NIBBLE_ENTRY(combine, NibbleCombine, "combining experts")

NibbleStatus nibble_gemm(NibbleQueue queue, int32_t kernel, const NibbleGemm* gemm) {
  if (kernel < 0 || kernel >= kKernelCount) return report("finding a GEMM", cudaErrorSymbolNotFound);
  return on_queue(kKernels[kernel].name, queue, [&](Target target) { return kKernels[kernel].launch(*gemm, target); });
}

NibbleStatus nibble_record_begin(NibbleQueue queue) {
  return on_queue("starting a CUDA graph", queue, begin_recording);
}

NibbleStatus nibble_record_end(NibbleQueue queue, void** recording) {
  return on_queue("finishing a CUDA graph", queue,
                  [&](Target target) { return end_recording(target, reinterpret_cast<cudaGraphExec_t*>(recording)); });
}

NibbleStatus nibble_replay(NibbleQueue queue, void* recording) {
  return on_queue("launching a CUDA graph", queue, [&](Target target) {
    return cudaGraphLaunch(static_cast<cudaGraphExec_t>(recording), target.stream);
  });
}

NibbleStatus nibble_record_destroy(int32_t device, void* recording) {
  return on_device("destroying a CUDA graph", device,
                   [&] { return cudaGraphExecDestroy(static_cast<cudaGraphExec_t>(recording)); });
}
