// Writes weights that came from the host in the order that the GEMMs read. A thread takes a piece.
#include "decoder.cuh"
#include "nibble_host.h"
#include "strip_order.cuh"

namespace nibble {
namespace arranging {

constexpr int kThreads = 128;

template <int kBits>
__global__ void __launch_bounds__(kThreads)
    arrange_kernel(const __grid_constant__ NibbleArrange arrange, int64_t pieces) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const StripOrder<kBits> order(arrange.depth, arrange.is_fp4, arrange.type);
  follow_previous();
  if (index < pieces) order.store_as_gpu(arrange.to, index, order.load_as_cpu(arrange.from, index));
}

}  // namespace arranging

cudaError_t launch_arrange(const NibbleArrange& arrange, const Target& target) {
  using namespace arranging;
  const int64_t pieces = int64_t{arrange.strips} * 16 * arrange.depth * arrange.bits / 8 / kPieceBytes;
  return with_bits(arrange.bits, [&](auto bits) {
    return launch<arrange_kernel<decltype(bits)::value>>(target, ceil_div(pieces, kThreads), kThreads, 0, arrange,
                                                         pieces);
  });
}

}  // namespace nibble

NIBBLE_ENTRY(arrange, NibbleArrange, "arranging the host's experts")
