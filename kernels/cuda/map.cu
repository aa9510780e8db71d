// Element-wise formulas over strided inputs. A thread takes a vector of the last axis.
#include "decoder.cuh"
#include "vec.cuh"

namespace nibble {
namespace mapping {

constexpr int kThreads = 128;

using Values = float[kVecSize];

__device__ __forceinline__ float sigmoid(float x) { return 1.0f / (1.0f + expf(-x)); }

template <class Function>
__device__ __forceinline__ void each(Values& top, const Values& below, Function function) {
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) top[i] = function(below[i], top[i]);
}

__device__ __forceinline__ void apply(int step, Values& top, const Values& below) {
#define NIBBLE_STEP(name, formula) \
  case NIBBLE_MAP_##name:          \
    return each(top, below, [](float left, float x) { return formula; })
  switch (step) {
    NIBBLE_STEP(NEG, -x);
    NIBBLE_STEP(RECIPROCAL, 1.0f / x);
    NIBBLE_STEP(EXP, expf(x));
    NIBBLE_STEP(LOG, logf(x));
    NIBBLE_STEP(RELU, x < 0.0f ? 0.0f : x);
    NIBBLE_STEP(SIGMOID, sigmoid(x));
    NIBBLE_STEP(SOFTPLUS, fmaxf(x, 0.0f) + log1pf(expf(-fabsf(x))));
    NIBBLE_STEP(TANH, tanhf(x));
    NIBBLE_STEP(GELU, sigmoid(x * (1.5957691216f + 0.0713548163f * x * x)) * x);
    NIBBLE_STEP(ADD, left + x);
    NIBBLE_STEP(SUB, left - x);
    NIBBLE_STEP(MUL, (left * x));
    NIBBLE_STEP(DIV, left / x);
    NIBBLE_STEP(AT_LEAST, left < x ? x : left);
    NIBBLE_STEP(AT_MOST, left > x ? x : left);
  }
#undef NIBBLE_STEP
}

// Elements `stride` apart. With a stride of 0, only the first.
__device__ __forceinline__ Vec fetch_apart(const NibbleMapInput& input, int64_t at, int64_t stride, int count) {
  if (stride <= 1) return fetch(input.array, input.type, at, stride == 0 ? 1 : count);
  Values values;
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) values[i] = i < count ? load_float(input.array, input.type, at + i * stride) : 0;
  return narrow(values, input.type);
}

// The stack stays in registers, so its entries move rather than its top.
template <int kInputs>
__global__ void __launch_bounds__(kThreads) map_kernel(const __grid_constant__ NibbleMap map, int64_t vecs) {
  const int64_t vec = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int last = map.rank - 1;
  const int64_t width = map.sizes[last], per_row = ceil_div(width, kVecSize);
  const int64_t row = vec / per_row, column = (vec - row * per_row) * kVecSize;
  const int count = vec_count(width - column);
  int64_t starts[kInputs], rest = row;
#pragma unroll
  for (int input = 0; input < kInputs; ++input) starts[input] = column * map.inputs[input].strides[last];
  // Unrolled, nvcc 13.0 reads the sizes at wrong offsets.
#pragma unroll 1
  for (int axis = last - 1; axis >= 0; --axis) {
    const int64_t outer = axis > 0 ? rest / map.sizes[axis] : 0, index = rest - outer * map.sizes[axis];
#pragma unroll
    for (int input = 0; input < kInputs; ++input) starts[input] += index * map.inputs[input].strides[axis];
    rest = outer;
  }
  follow_previous();
  if (vec >= vecs) return;

  Vec fetched[kInputs];
#pragma unroll
  for (int input = 0; input < kInputs; ++input) {
    const NibbleMapInput& from = map.inputs[input];
    fetched[input] = from.array ? fetch_apart(from, starts[input], from.strides[last], count) : Vec{};
  }
  Values stack[NIBBLE_MAP_DEPTH] = {};
  const auto move = [&](int to, int from) { each(stack[to], stack[from], [](float moved, float) { return moved; }); };
  for (int index = 0; index < map.step_count; ++index) {
    const int step = map.steps[index];
    if (step >= NIBBLE_MAP_INPUTS) {
      apply(step, stack[0], stack[1]);
#pragma unroll
      for (int entry = 1; entry < NIBBLE_MAP_DEPTH - 1; ++entry) {
        if (step >= NIBBLE_MAP_ADD) move(entry, entry + 1);
      }
      continue;
    }
#pragma unroll
    for (int entry = NIBBLE_MAP_DEPTH - 1; entry > 0; --entry) move(entry, entry - 1);
    Vec bits = fetched[0];
#pragma unroll
    for (int input = 1; input < kInputs; ++input) {
      if (step == input) bits = fetched[input];
    }
    widen(bits, map.inputs[step].type, stack[0]);
    const float first = stack[0][0];
    if (map.inputs[step].strides[last] == 0) each(stack[0], stack[0], [=](float, float) { return first; });
  }
  put(map.output, map.output_type, row * map.output_stride + column, narrow(stack[0], map.output_type), count);
}

}  // namespace mapping

cudaError_t launch_map(const NibbleMap& map, const Target& target) {
  using namespace mapping;
  int64_t vecs = ceil_div(map.sizes[map.rank - 1], kVecSize);
  for (int axis = 0; axis < map.rank - 1; ++axis) vecs *= map.sizes[axis];
  const int64_t blocks = ceil_div(vecs, kThreads);
  return map.inputs[2].array ? launch<map_kernel<NIBBLE_MAP_INPUTS>>(target, blocks, kThreads, 0, map, vecs)
                             : launch<map_kernel<2>>(target, blocks, kThreads, 0, map, vecs);
}

}  // namespace nibble

NIBBLE_ENTRY(map, NibbleMap, "mapping elements")
