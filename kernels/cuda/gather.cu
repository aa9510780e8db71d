// Looks up entries of a table, and expands them if it is quantized. A thread takes a vector of a line.
#include "decoder.cuh"
#include "vec.cuh"

namespace nibble {
namespace gathering {

constexpr int kThreads = 128;

// An unquantized entry is one line.
__host__ __device__ inline int64_t line_length(const NibbleGather& gather) {
  return gather.bits ? gather.line : gather.width;
}

__device__ __forceinline__ int code_at(const uint8_t* line, int bits, int64_t index) {
  return load(line + index * bits / 8) >> index * bits % 8 & ((1 << bits) - 1);
}

__device__ __forceinline__ Vec expand(const NibbleGather& gather, int64_t line, int64_t column, int count) {
  const int bits = gather.bits;
  const int64_t blocks = ceil_div(int64_t{gather.line}, gather.block), block = column / gather.block;
  const uint8_t* codes = static_cast<const uint8_t*>(gather.table) + line * ceil_div(int64_t{gather.line} * bits, 8);
  const int zero =
      gather.zeros ? code_at(gather.zeros + line * ceil_div(blocks * bits, 8), bits, block) : 1 << (bits - 1);
  const float scale = load_float(gather.scales, gather.type, line * blocks + block);
  float values[kVecSize];
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) values[i] = i < count ? (code_at(codes, bits, column + i) - zero) * scale : 0.0f;
  return narrow(values, gather.type);
}

__global__ void __launch_bounds__(kThreads) gather_kernel(const __grid_constant__ NibbleGather gather, int64_t vecs) {
  const int64_t vec = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t length = line_length(gather), per_line = ceil_div(length, kVecSize), lines = gather.width / length;
  const int64_t output_line = vec / per_line, column = vec % per_line * kVecSize, row = output_line / lines;
  const int64_t first_line = row / gather.count * gather.entries * lines + output_line % lines;
  const int32_t* const own_index = gather.indices + row % gather.count;
  follow_previous();
  if (vec >= vecs) return;
  const int64_t index = load(own_index);
  const int64_t position = index < 0 ? index + gather.entries : index;
  const int64_t line = first_line + position * lines;
  const int count = vec_count(length - column);
  Vec values{};
  if (position >= 0 && position < gather.entries) {
    values = gather.bits ? expand(gather, line, column, count)
                         : fetch(gather.table, gather.type, line * length + column, count);
  }
  put(gather.output, gather.type, output_line * length + column, values, count);
}

}  // namespace gathering

cudaError_t launch_gather(const NibbleGather& gather, const Target& target) {
  using namespace gathering;
  const int64_t length = line_length(gather);
  const int64_t vecs = gather.outer * gather.count * (gather.width / length) * ceil_div(length, kVecSize);
  return launch<gather_kernel>(target, ceil_div(vecs, kThreads), kThreads, 0, gather, vecs);
}

}  // namespace nibble

NIBBLE_ENTRY(gather, NibbleGather, "gathering rows")
