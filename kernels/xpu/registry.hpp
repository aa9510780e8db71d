// The table of GEMM kernels, which is generated from variants.rs. It includes nothing of SYCL's, which is slow to read.
#pragma once

#include "nibble_kernels.h"

namespace nibble {

struct GemmKernel {
  const char* name;
  // Takes a sycl::queue.
  void (*launch)(void* queue, const NibbleGemm& gemm);
};

extern const GemmKernel kKernels[];
extern const int kKernelCount;

}  // namespace nibble
