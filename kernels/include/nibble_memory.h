// The part of the C ABI for a caller that runs ahead of the GPU. Only the CUDA library has it.
#ifndef NIBBLE_MEMORY_H_
#define NIBBLE_MEMORY_H_

#include "nibble_kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

#define NIBBLE_UPLOAD_ALIGNMENT 16

// A copy from pinned memory, which is filled before the launch. Both addresses are equally far from being aligned.
typedef struct NibbleUpload {
  void* to;
  const void* from;
  int64_t bytes;  // at least 1
} NibbleUpload;

// Host memory that the device reads at the same address. It is aligned to 256 bytes, and never freed.
NIBBLE_EXPORT NibbleStatus nibble_allocate_pinned(int32_t device, size_t bytes, void** pointer);
NIBBLE_EXPORT NibbleStatus nibble_free_bytes(int32_t device, size_t* bytes);
NIBBLE_EXPORT NibbleStatus nibble_upload(NibbleQueue queue, const NibbleUpload* upload);

#ifdef __cplusplus
}
#endif

#endif  // NIBBLE_MEMORY_H_
