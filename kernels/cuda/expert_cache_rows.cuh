// Quantizes the twin's activations as the CPU's `Int8Run` does, into the order in which tensor cores take them.
#pragma once

#include "expert_cache_exact.cuh"
#include "nibble_expert_cache.h"
#include "vec.cuh"

namespace nibble {
namespace twinning {

constexpr int kAtom = 64, kStep = 16;
constexpr int kQuantizeThreads = 128;

// An atom of one row is two runs. Each has coarse codes, and fine ones for what those miss.
struct RowAtom {
  uint32_t codes[2][4][4];  // [coarse or fine][t][step]: depths 16 * step + 2t plus 0, 8, 1 and 9
  float scales[2][2];       // [run][coarse or fine]
};
static_assert(sizeof(RowAtom) == NIBBLE_TWIN_ATOM_BYTES);

// Eight lanes hold a run. This gives a lane's codes and the run's scale, and leaves in `values` what the codes miss.
__device__ __forceinline__ uint32_t quantize(float (&values)[4], float& scale) {
  using exact::Real;
  // As integers, magnitudes keep their order and NaN is the largest.
  uint32_t bits = 0, codes = 0;
#pragma unroll
  for (const float value : values) bits = max(bits, __float_as_uint(value) & 0x7fffffff);
#pragma unroll
  for (int distance = 4; distance > 0; distance /= 2)
    bits = max(bits, __float_as_uint(__shfl_xor_sync(kAllLanes, __uint_as_float(bits), distance)));
  const float largest = __uint_as_float(bits), quotient = __fdiv_rn(127, largest);
  const float inverse = quotient < INFINITY ? quotient : 0;
  scale = largest < INFINITY ? __fdiv_rn(largest, 127) : NAN;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int8_t code = largest < INFINITY ? __float_as_uint((Real(values[i]) * inverse + exact::kRound).value) : 0;
    codes |= uint32_t{static_cast<uint8_t>(code)} << 8 * i;
    values[i] = (values[i] - Real(code) * scale).value;
  }
  return codes;
}

// Sixteen threads make an atom.
__global__ void __launch_bounds__(kQuantizeThreads) quantize_kernel(const __grid_constant__ NibbleTwin twin) {
  const int64_t index = (int64_t{blockIdx.x} * kQuantizeThreads + threadIdx.x) / 16;
  const int atoms = twin.weights.depth / kAtom, row = index / atoms, step = threadIdx.x / 4 % 4, t = threadIdx.x % 4;
  follow_previous();
  float values[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int k = index % atoms * kAtom + step * kStep + 2 * t + i % 2 * 8 + i / 2;
    const bool exists = row < twin.input_rows && k < twin.input_width;
    values[i] = exists ? load_float(twin.input, twin.input_type, int64_t{row} * twin.input_stride + k) : 0;
  }
  RowAtom* const atom = static_cast<RowAtom*>(twin.scratch) + index;
#pragma unroll
  for (int fine = 0; fine < 2; ++fine) {
    float scale;
    const uint32_t codes = quantize(values, scale);
    if (row >= twin.input_rows) continue;
    store(&atom->codes[fine][t][step], codes);
    if (threadIdx.x % 8 == 0) store(&atom->scales[step / 2][fine], scale);
  }
}

}  // namespace twinning
}  // namespace nibble
