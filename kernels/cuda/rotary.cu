// Rotates heads by their tokens' positions. A thread makes one element.
#include "decoder.cuh"
#include "vec.cuh"

namespace nibble {
namespace rotating {

constexpr int kThreads = 256;

__device__ __forceinline__ int stream_of(const NibbleRotary& rotary, int pair) {
  if (!rotary.take_turns) return (pair >= rotary.sections[0]) + (pair >= rotary.sections[0] + rotary.sections[1]);
  return pair / 3 < rotary.sections[pair % 3] ? pair % 3 : 0;
}

__global__ void __launch_bounds__(kThreads) rotary_kernel(const __grid_constant__ NibbleRotary rotary, int64_t count) {
  const int64_t at = int64_t{blockIdx.x} * kThreads + threadIdx.x, row = at / rotary.head_dim;
  const int column = at - row * rotary.head_dim, type = rotary.type;
  const int64_t sequence = row / rotary.heads / rotary.tokens;
  const int token = (rotary.heads_first ? row : row / rotary.heads) % rotary.tokens;
  follow_previous();
  if (at >= count) return;
  float value = load_float(rotary.input, type, at);
  if (column < 2 * rotary.pairs) {
    const int pair = rotary.interleaved ? column / 2 : column % rotary.pairs;
    const int sign = (rotary.interleaved ? column % 2 : column >= rotary.pairs) ? 1 : -1;
    const float other = load_float(rotary.input, type, at - sign * (rotary.interleaved ? 1 : rotary.pairs));
    const int64_t own = (int64_t{stream_of(rotary, pair)} * rotary.batch + sequence) * rotary.tokens + token;
    const int64_t position = rotary.is_offset ? load(rotary.positions) + token : load(rotary.positions + own);
    const int64_t angle = position * rotary.columns + pair;
    value = value * load_float(rotary.cosines, type, angle) + sign * other * load_float(rotary.sines, type, angle);
  }
  store_float(rotary.output, type, at, value);
}

}  // namespace rotating

cudaError_t launch_rotary(const NibbleRotary& rotary, const Target& target) {
  using namespace rotating;
  const int64_t count = int64_t{rotary.batch} * rotary.tokens * rotary.heads * rotary.head_dim;
  return launch<rotary_kernel>(target, ceil_div(count, kThreads), kThreads, 0, rotary, count);
}

}  // namespace nibble

NIBBLE_ENTRY(rotary, NibbleRotary, "rotating heads")
