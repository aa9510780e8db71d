// Keeps count of the recordings in progress, and of the memory that waits for them.
#include <mutex>
#include <vector>

#include "recording.cuh"

namespace nibble {
namespace {

struct Recorders {
  std::mutex mutex;
  int open = 0;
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

}  // namespace nibble
