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

// `lanes` threads take a group. Each keeps its first vector in registers, and reads any others twice.
template <int kType>
__global__ void __launch_bounds__(kThreads) gated_norm_kernel(const __grid_constant__ NibbleGatedNorm norm, int lanes) {
  const int64_t group = int64_t{blockIdx.x} * (kThreads / lanes) + threadIdx.x / lanes, row = group / norm.groups;
  const int64_t at = group * norm.width, gate_at = row * norm.gate.stride + (group - row * norm.groups) * norm.width;
  const int64_t width = row < norm.rows ? norm.width : 0, first = threadIdx.x % lanes * kVecSize;
  if (first < width) prefetch(norm.gain, kType, first);
  follow_previous();

  Vec input, gate, gain;
  const auto take_in = [&](int64_t column) {
    const int count = vec_count(width - column);
    input = fetch(norm.input, kType, at + column, count);
    gate = fetch(norm.gate.data, kType, gate_at + column, count);
    gain = norm.gain ? fetch(norm.gain, kType, column, count) : Vec{};
  };
  take_in(first);
  float values[kVecSize], gates[kVecSize], gains[kVecSize], squares = 0;
  for (int64_t column = first; column < width; column += lanes * kVecSize) {
    widen(column == first ? input : fetch(norm.input, kType, at + column, vec_count(width - column)), kType, values);
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) squares += values[i] * values[i];
  }
  const float factor = rsqrtf(sum_over_lanes(squares, lanes) / norm.width + norm.epsilon);
  for (int64_t column = first; column < width; column += lanes * kVecSize) {
    if (column != first) take_in(column);
    widen(input, kType, values), widen(gate, kType, gates), widen(gain, kType, gains);
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) values[i] *= (norm.gain ? factor * gains[i] : 1.0f) * gating(norm, gates[i]);
    put(norm.output, kType, at + column, narrow(values, kType), vec_count(width - column));
  }
}

}  // namespace gates

cudaError_t launch_decay_gate(const NibbleDecayGate& gate, const Target& target) {
  using namespace gates;
  return launch<decay_gate_kernel>(target, ceil_div(gate.rows * gate.heads, kThreads), kThreads, 0, gate);
}

cudaError_t launch_gated_norm(const NibbleGatedNorm& norm, const Target& target) {
  using namespace gates;
  int lanes = 1;
  while (lanes < 32 && lanes * kVecSize < norm.width) lanes *= 2;
  const int64_t blocks = ceil_div(norm.rows * norm.groups, kThreads / lanes);
  return with_type(norm.type, [&](auto type) {
    return launch<gated_norm_kernel<decltype(type)::value>>(target, blocks, kThreads, 0, norm, lanes);
  });
}

}  // namespace nibble

NIBBLE_ENTRY(decay_gate, NibbleDecayGate, "making decays")
NIBBLE_ENTRY(gated_norm, NibbleGatedNorm, "normalizing and gating rows")
