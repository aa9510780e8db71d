// Writes weights that came from the host in the order that the GEMMs read. A thread takes a piece.
#include "decoder.cuh"
#include "nibble_host.h"
#include "strip_order.cuh"

namespace nibble {
namespace arranging {

constexpr int kThreads = 128;

// Pieces pass through shared memory, so that each store fills whole sectors. The swizzle spares it bank conflicts.
__device__ __forceinline__ uint4& staged(int piece, int vector) {
  return shared<uint4>(piece * kPieceBytes + (vector ^ (piece >> 1 & 3)) * sizeof(uint4));
}

template <int kBits>
__global__ void __launch_bounds__(kThreads)
    arrange_kernel(const __grid_constant__ NibbleArrange arrange, int64_t pieces) {
  const int64_t first = int64_t{blockIdx.x} * kThreads;
  const StripOrder<kBits> order(arrange.depth, arrange.is_fp4, arrange.type);
  follow_previous();
  if (first + threadIdx.x < pieces) {
    order.emit_as_gpu(order.load_as_cpu(arrange.from, first + threadIdx.x),
                      [](int vector, uint4 four) { staged(threadIdx.x, vector) = four; });
  }
  __syncthreads();
#pragma unroll
  for (int turn = 0; turn < 4; ++turn) {
    const int piece = (turn * kThreads + threadIdx.x) / 4, vector = threadIdx.x % 4;
    if (first + piece >= pieces) break;
    store(static_cast<uint4*>(arrange.to) + order.vector_at(first + piece, vector), staged(piece, vector));
  }
}

}  // namespace arranging

cudaError_t launch_arrange(const NibbleArrange& arrange, const Target& target) {
  using namespace arranging;
  const int64_t pieces = int64_t{arrange.strips} * 16 * arrange.depth * arrange.bits / 8 / kPieceBytes;
  return with_bits(arrange.bits, [&](auto bits) {
    return launch<arrange_kernel<decltype(bits)::value>>(target, ceil_div(pieces, kThreads), kThreads,
                                                         kThreads * kPieceBytes, arrange, pieces);
  });
}

}  // namespace nibble

NIBBLE_ENTRY(arrange, NibbleArrange, "arranging the host's experts")
