// Finds the driver's functions through the runtime, so that the library loads where there is no driver.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>
#include <cuda_runtime.h>

namespace nibble {

// Null if there is none.
template <class Function>
Function driver_function(const char* name) {
  void* function = nullptr;
  cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault);
  return reinterpret_cast<Function>(function);
}

// The runtime numbers its errors as the driver does.
inline cudaError_t as_runtime_error(CUresult result) { return static_cast<cudaError_t>(result); }

}  // namespace nibble
