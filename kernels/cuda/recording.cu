// Keeps count of the recordings in progress, and of the memory that waits for them.
#include <condition_variable>
#include <mutex>
#include <vector>

#include "recording.cuh"

namespace nibble {
namespace {

struct Recorders {
  std::mutex mutex;
  int open = 0;
  std::condition_variable all_ended;
  std::vector<void*> to_free;
};

// Never destroyed: sessions may free their memory while the process exits.
Recorders& recorders_of(int device) {
  static Recorders* const all = new Recorders[kMaxDevices];
  return all[device];
}

}  // namespace

cudaError_t begin_recording(const Target& target) {
  Recorders& recorders = recorders_of(target.device);
  const std::lock_guard lock(recorders.mutex);
  // The relaxed mode lets every thread allocate meanwhile.
  NIBBLE_TRY(cudaStreamBeginCapture(target.stream, cudaStreamCaptureModeRelaxed));
  ++recorders.open;
  return cudaSuccess;
}

cudaError_t end_recording(const Target& target, cudaGraphExec_t* recording) {
  cudaGraph_t graph = nullptr;
  // This ends even a recording that something has invalidated.
  cudaError_t error = cudaStreamEndCapture(target.stream, &graph);
  if (error == cudaSuccess) error = cudaGraphInstantiate(recording, graph, 0);
  if (graph) cudaGraphDestroy(graph);

  Recorders& recorders = recorders_of(target.device);
  const std::lock_guard lock(recorders.mutex);
  if (recorders.open > 0 && --recorders.open == 0) {
    // These fail only on a broken device, which the next call reports.
    for (void* pointer : recorders.to_free) cudaFree(pointer);
    recorders.to_free.clear();
    recorders.all_ended.notify_all();
  }
  return error;
}

cudaError_t free_between_recordings(int device, void* pointer) {
  Recorders& recorders = recorders_of(device);
  const std::lock_guard lock(recorders.mutex);
  if (recorders.open == 0) return cudaFree(pointer);
  try {
    recorders.to_free.push_back(pointer);
  } catch (const std::bad_alloc&) {
    return cudaErrorMemoryAllocation;
  }
  return cudaSuccess;
}

cudaError_t unpin_between_recordings(int device, void* pointer) {
  Recorders& recorders = recorders_of(device);
  std::unique_lock lock(recorders.mutex);
  recorders.all_ended.wait(lock, [&] { return recorders.open == 0; });
  const cudaError_t waited = cudaDeviceSynchronize();
  NIBBLE_TRY(cudaHostUnregister(pointer));
  return waited;
}

}  // namespace nibble
