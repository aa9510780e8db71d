// The gates around a recurrence: those of its decay and rate, and the gated norm of its output.
#include "decoder.cuh"
#include "recurrent.cuh"

namespace nibble {
namespace gates {

using namespace recurrent;

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads) decay_gate_kernel(const __grid_constant__ NibbleDecayGate gate) {
  follow_previous();
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x, head = index % gate.heads;
  if (index >= gate.rows * gate.heads) return;
  const float x = load_float(gate.decay_input, gate.type, index) + load(gate.biases + head);
  if (gate.decay) store_float(gate.decay, gate.type, index, load(gate.scales + head) * softplus(x));
  if (gate.rate) store_float(gate.rate, gate.type, index, sigmoid(load_float(gate.rate_input, gate.type, index)));
}

// 2^`lane_bits` threads take a group, and `slices` blocks take a row. Each thread keeps its first vector in registers,
// and reads any others twice. If `kPlain`, it has just one, which is whole and aligned.
template <int kType, bool kPlain>
__global__ void __launch_bounds__(kThreads)
    gated_norm_kernel(const __grid_constant__ NibbleGatedNorm norm, int lane_bits, unsigned slices) {
  const int lanes = 1 << lane_bits, first = (threadIdx.x & (lanes - 1)) * kVecSize;
  const int64_t row = blockIdx.x / slices,
                group = blockIdx.x % slices * (kThreads >> lane_bits) + (threadIdx.x >> lane_bits);
  const int64_t at = (row * norm.groups + group) * norm.width, gate_at = row * norm.gate.stride + group * norm.width;
  const int64_t width = group < norm.groups ? norm.width : 0;
  if (row == 0 && first < width) prefetch(norm.gain, kType, first);
  follow_previous();

  const auto vec_of = [&](const void* array, int64_t start, int64_t column) {
    if (!array || column >= width) return Vec{};
    return kPlain ? fetch_aligned<kType>(array, start + column)
                  : fetch(array, kType, start + column, vec_count(width - column));
  };
  Vec input = vec_of(norm.input, at, first), gate = vec_of(norm.gate.data, gate_at, first),
      gain = vec_of(norm.gain, 0, first);
  float values[kVecSize], gates[kVecSize], gains[kVecSize], squares = 0;
  for (int64_t column = first; column < width; column += lanes * kVecSize) {
    widen(column == first ? input : vec_of(norm.input, at, column), kType, values);
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) squares += values[i] * values[i];
    if (kPlain) break;
  }
  const float factor = rsqrtf(__fdividef(sum_over_lanes(squares, lanes), norm.width) + norm.epsilon);
  for (int64_t column = first; column < width; column += lanes * kVecSize) {
    if (column != first) {
      input = vec_of(norm.input, at, column), gate = vec_of(norm.gate.data, gate_at, column),
      gain = vec_of(norm.gain, 0, column);
    }
    widen(input, kType, values), widen(gate, kType, gates), widen(gain, kType, gains);
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) values[i] *= (norm.gain ? factor * gains[i] : 1.0f) * gating(norm, gates[i]);
    put(norm.output, kType, at + column, narrow(values, kType), kPlain ? kVecSize : vec_count(width - column));
    if (kPlain) break;
  }
}

}  // namespace gates

cudaError_t launch_decay_gate(const NibbleDecayGate& gate, const Target& target) {
  using namespace gates;
  return launch<decay_gate_kernel>(target, ceil_div(gate.rows * gate.heads, kThreads), kThreads, 0, gate);
}

cudaError_t launch_gated_norm(const NibbleGatedNorm& norm, const Target& target) {
  using namespace gates;
  int lane_bits = 0;
  while (lane_bits < 5 && kVecSize << lane_bits < norm.width) ++lane_bits;
  const unsigned slices = ceil_div(int64_t{norm.groups}, kThreads >> lane_bits);
  const bool is_plain = norm.width % kVecSize == 0 && norm.width <= 32 * kVecSize && is_aligned(norm.gate, norm.type) &&
                        is_aligned({norm.input, 0}, norm.type) && is_aligned({norm.gain, 0}, norm.type);
  return with_type(norm.type, [&](auto type) {
    constexpr int kType = decltype(type)::value;
    const int64_t blocks = norm.rows * slices;
    return is_plain ? launch<gated_norm_kernel<kType, true>>(target, blocks, kThreads, 0, norm, lane_bits, slices)
                    : launch<gated_norm_kernel<kType, false>>(target, blocks, kThreads, 0, norm, lane_bits, slices);
  });
}

}  // namespace nibble

NIBBLE_ENTRY(decay_gate, NibbleDecayGate, "making decays")
NIBBLE_ENTRY(gated_norm, NibbleGatedNorm, "normalizing and gating rows")
