// Records a stream's work as a CUDA graph. All of these act on the current device.
#pragma once

#include "launch.cuh"

namespace nibble {

cudaError_t begin_recording(const Target& target);
cudaError_t end_recording(const Target& target, cudaGraphExec_t* recording);

// Freeing waits for the whole device, which a stream that records does not allow. So while one does, the memory is kept
// until the last recording ends. Blocking instead could deadlock, as the caller may hold a lock that the recorder
// needs.
cudaError_t free_between_recordings(int device, void* pointer);

// Unpinning waits for the device too, but cannot be put off: the caller unmaps the pages next, and until they are
// unpinned the driver would read them in place of whatever is mapped there later. So this blocks.
cudaError_t unpin_between_recordings(int device, void* pointer);

}  // namespace nibble
