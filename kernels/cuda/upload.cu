// Uploads with a kernel, which reads the host's memory while the previous launch ends. The copy engine would start only
// after that launch, and the next one only after the copy.
#include "decoder.cuh"
#include "nibble_memory.h"

namespace nibble {
namespace uploading {

constexpr int kThreads = 256;
static_assert(NIBBLE_UPLOAD_ALIGNMENT == sizeof(uint4));

__host__ __device__ inline int phase_of(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % NIBBLE_UPLOAD_ALIGNMENT;
}

// Each thread has one aligned vector, of which the first and the last may be written only in part.
__global__ void __launch_bounds__(kThreads) upload_kernel(const __grid_constant__ NibbleUpload upload) {
  const int64_t start = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * NIBBLE_UPLOAD_ALIGNMENT - phase_of(upload.to);
  // The next launch is an upload or a run's first, so it reads nothing early that any launch writes. Uploads in a row
  // then cross the bus together.
  release_next();
  uint4 vector{};
  // No cache may answer: the host has written these addresses before.
  if (start < upload.bytes)
    vector = __ldcv(reinterpret_cast<const uint4*>(static_cast<const char*>(upload.from) + start));
  follow_previous();
  uint8_t* const to = static_cast<uint8_t*>(upload.to) + start;
  if (start >= 0 && start + NIBBLE_UPLOAD_ALIGNMENT <= upload.bytes) return store(reinterpret_cast<uint4*>(to), vector);
  const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
  for (int i = 0; i < NIBBLE_UPLOAD_ALIGNMENT; ++i) {
    if (start + i >= 0 && start + i < upload.bytes) store(to + i, static_cast<uint8_t>(words[i / 4] >> i % 4 * 8));
  }
}

}  // namespace uploading

cudaError_t launch_upload(const NibbleUpload& upload, const Target& target) {
  using namespace uploading;
  const int64_t blocks = ceil_div(phase_of(upload.to) + upload.bytes, kThreads * NIBBLE_UPLOAD_ALIGNMENT);
  return launch<upload_kernel>(target, blocks, kThreads, 0, upload);
}

}  // namespace nibble

NIBBLE_ENTRY(upload, NibbleUpload, "uploading")
