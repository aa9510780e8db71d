// surface [OFFSET STRIDE]...: runs a GEMM on f16 rows that start OFFSET bytes into an allocation, STRIDE elements
// apart.
#include <cstdio>
#include <cstdlib>
#include <initializer_list>

#include "nibble_kernels.h"

static void check(NibbleStatus status) {
  if (status == NIBBLE_OK) return;
  std::puts(nibble_last_error());
  std::exit(1);
}

int main(int, char** arguments) {
  const NibbleQueue queue{};
  void *input, *weights, *output;
  for (void** array : {&input, &weights, &output}) check(nibble_allocate(0, 1 << 16, array));
  NibbleGemm gemm{};
  gemm.weights.values = weights;
  gemm.weights.experts = 1, gemm.weights.channels = gemm.weights.depth = 64;
  gemm.output = output;
  gemm.rows = 8, gemm.output_stride = 64;
  int32_t kernel;
  check(nibble_find_kernel("float_32x128_f16", &kernel));
  for (char** pair = arguments + 1; *pair; pair += 2) {
    gemm.input = static_cast<char*>(input) + std::atoi(pair[0]);
    gemm.input_stride = std::atoi(pair[1]);
    check(nibble_gemm(queue, kernel, &gemm));
    std::puts(nibble_stream_synchronize(queue) == NIBBLE_OK ? "legal" : nibble_last_error());
  }
}
