// Element-wise functions with broadcasting. A thread takes a vector of the last axis.
#include "decoder.cuh"
#include "vec.cuh"

namespace nibble {
namespace mapping {

constexpr int kThreads = 256;

__device__ __forceinline__ float apply(int function, float left, float right) {
  if (function == NIBBLE_SIGMOID) return 1.0f / (1.0f + expf(-left));
  if (function == NIBBLE_ADD) return left + right;
  if (function == NIBBLE_SUB) return left - right;
  return function == NIBBLE_MUL ? left * right : left;
}

template <int kType>
__global__ void __launch_bounds__(kThreads) map_kernel(const __grid_constant__ NibbleMap map, int64_t vecs) {
  follow_previous();
  const int64_t vec = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (vec >= vecs) return;
  const int last = map.rank - 1;
  const int64_t width = map.sizes[last], per_row = ceil_div(width, kVecSize);
  const int64_t row = vec / per_row, column = (vec - row * per_row) * kVecSize;
  const int count = vec_count(width - column);
  const bool left_varies = map.left_strides[last] != 0, right_varies = map.right_strides[last] != 0;
  int64_t left_at = left_varies ? column : 0, right_at = right_varies ? column : 0, rest = row;
  for (int axis = last - 1; axis >= 0; --axis) {
    const int64_t outer = axis > 0 ? rest / map.sizes[axis] : 0, index = rest - outer * map.sizes[axis];
    left_at += index * map.left_strides[axis];
    right_at += index * map.right_strides[axis];
    rest = outer;
  }

  const Vec left_bits = fetch(map.left, kType, left_at, left_varies ? count : 1);
  const Vec right_bits = map.right ? fetch(map.right, kType, right_at, right_varies ? count : 1) : Vec{};
  float left[kVecSize], right[kVecSize], results[kVecSize];
  widen(left_bits, kType, left);
  widen(right_bits, kType, right);
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) {
    results[i] = apply(map.function, left_varies ? left[i] : left[0], right_varies ? right[i] : right[0]);
  }
  put(map.output, map.output_type, row * width + column, narrow(results, map.output_type), count);
}

}  // namespace mapping

cudaError_t launch_map(const NibbleMap& map, const Target& target) {
  using namespace mapping;
  int64_t vecs = ceil_div(map.sizes[map.rank - 1], kVecSize);
  for (int axis = 0; axis < map.rank - 1; ++axis) vecs *= map.sizes[axis];
  return with_type(map.input_type, [&](auto type) {
    return launch<map_kernel<decltype(type)::value>>(target, ceil_div(vecs, kThreads), kThreads, 0, map, vecs);
  });
}

}  // namespace nibble

NIBBLE_ENTRY(map, NibbleMap, "mapping elements")
