// The table of GEMM kernels, which the build generates from variants.rs.
#pragma once

#include "launch.cuh"
#include "nibble_kernels.h"

namespace nibble {

struct Kernel {
  const char* name;
  cudaError_t (*launch)(const NibbleGemm&, const Target&);
};

extern const Kernel kKernels[];
extern const int kKernelCount;

}  // namespace nibble
