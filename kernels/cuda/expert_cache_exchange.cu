// Exchanges two experts' weights between the host's memory and the device's. Every byte is read and then written by the
// same block, so neither side needs spare room.
#include <algorithm>

#include "decoder.cuh"
#include "nibble_expert_cache.h"
#include "strip_order.cuh"

namespace nibble {
namespace exchanging {

constexpr int kThreads = 128;
// Enough to fill the bus both ways, and so few that a launch with nothing to do costs little.
constexpr int kMostBlocks = 128;
// A block takes so many vectors at a time, a piece for each thread.
constexpr int kPieceVectors = kPieceBytes / sizeof(uint4), kBlockVectors = kThreads * kPieceVectors;

// The two experts' shares of one array.
struct Shares {
  uint4* host;
  uint4* device;
  int64_t vectors;

  __device__ Shares(const void* on_host, const void* on_device, int64_t bytes, NibbleSwap swap)
      : vectors(on_host ? bytes / sizeof(uint4) : 0) {
    host = static_cast<uint4*>(const_cast<void*>(on_host)) + swap.host * vectors;
    device = static_cast<uint4*>(const_cast<void*>(on_device)) + swap.device * vectors;
  }
};

__host__ __device__ inline int64_t value_bytes(const NibbleWeights& weights, const NibbleCoding& coding) {
  return int64_t{weights.channels} * weights.depth * coding.bits / 8;
}

__device__ __forceinline__ void exchange_plain(const Shares& shares, int blocks) {
  for (int64_t at = blockIdx.x * kThreads + threadIdx.x; at < shares.vectors; at += blocks * kThreads) {
    const uint4 promoted = load_fresh(shares.host + at), demoted = load(shares.device + at);
    store(shares.device + at, promoted), store(shares.host + at, demoted);
  }
}

// The host's side passes through shared memory, so that it crosses the bus in whole lines.
template <int kBits>
__device__ __forceinline__ void exchange_values(const Shares& shares, const StripOrder<kBits>& order, int blocks) {
  for (int64_t first = blockIdx.x * kBlockVectors; first < shares.vectors; first += blocks * kBlockVectors) {
    const int count = min(shares.vectors - first, int64_t{kBlockVectors});
    uint4 vectors[kPieceVectors] = {};
#pragma unroll
    for (int i = 0, at = threadIdx.x; i < kPieceVectors; ++i, at += kThreads) {
      if (at < count) vectors[i] = load_fresh(shares.host + first + at);
    }
#pragma unroll
    for (int i = 0; i < kPieceVectors; ++i) shared<uint4>((i * kThreads + threadIdx.x) * sizeof(uint4)) = vectors[i];
    __syncthreads();
    if (threadIdx.x * kPieceVectors < count) {
      const StripPiece demoted = order.load_as_gpu(shares.device + first, threadIdx.x);
      StripPiece promoted;
#pragma unroll
      for (int i = 0; i < kPieceWords; ++i) {
        // Eight pieces share eight lines, and each has two words of every line.
        uint32_t& word = shared<uint32_t>((threadIdx.x / 8 * 128 + i / 2 * 16 + threadIdx.x % 8 * 2 + i % 2) * 4);
        promoted.words[i] = word, word = demoted.words[i];
      }
      order.store_as_gpu(shares.device + first, threadIdx.x, promoted);
    }
    __syncthreads();
    for (int at = threadIdx.x; at < count; at += kThreads)
      store(shares.host + first + at, shared<uint4>(at * sizeof(uint4)));
  }
}

__global__ void __launch_bounds__(kThreads)
    exchange_kernel(const __grid_constant__ NibbleExchange exchange, int blocks) {
  follow_previous();
  const NibbleSwap swap{load(&exchange.swap->host), load(&exchange.swap->device)};
  if (swap.host < 0) return;
  for (int index = 0; index < 2; ++index) {
    const NibbleWeights &host = exchange.host[index], &device = exchange.device[index];
    const NibbleCoding& coding = exchange.codings[index];
    const Shares values(host.values, device.values, value_bytes(host, coding), swap);
    if (coding.bits == 4) exchange_values(values, StripOrder<4>(host.depth, coding.is_fp4, coding.type), blocks);
    if (coding.bits == 8) exchange_values(values, StripOrder<8>(host.depth, false, coding.type), blocks);
    const int64_t groups = int64_t{host.channels} * host.groups, floats = host.channels * sizeof(float);
    exchange_plain({host.scales, device.scales, 2 * groups, swap}, blocks);
    exchange_plain({host.zeros, device.zeros, groups, swap}, blocks);
    exchange_plain({host.multipliers, device.multipliers, floats, swap}, blocks);
    exchange_plain({host.biases, device.biases, floats, swap}, blocks);
  }
}

}  // namespace exchanging

cudaError_t launch_exchange(const NibbleExchange& exchange, const Target& target) {
  using namespace exchanging;
  const int64_t bytes = value_bytes(exchange.host[0], exchange.codings[0]);
  const int blocks = std::min<int64_t>(ceil_div(bytes, kBlockVectors * sizeof(uint4)), kMostBlocks);
  return launch<exchange_kernel>(target, blocks, kThreads, kThreads * kPieceBytes, exchange, blocks);
}

}  // namespace nibble

NIBBLE_ENTRY(exchange, NibbleExchange, "exchanging experts")
