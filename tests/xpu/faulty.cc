// Passes for an Intel GPU: the emulator, except that the kernel named by FAULTY_KERNEL leaves out its biases.
#include <dlfcn.h>

#include <cstdlib>

#include "nibble_kernels.h"

NibbleStatus nibble_gemm(NibbleQueue queue, int32_t kernel, const NibbleGemm* gemm) {
  static const auto emulated = reinterpret_cast<decltype(&nibble_gemm)>(dlsym(RTLD_NEXT, "nibble_gemm"));
  NibbleGemm launch = *gemm;
  int32_t faulty;
  const char* name = std::getenv("FAULTY_KERNEL");
  if (name && nibble_find_kernel(name, &faulty) == NIBBLE_OK && kernel == faulty) launch.weights.biases = nullptr;
  return emulated(queue, kernel, &launch);
}
