// Moves experts' weights from the host's memory to the device's and, in an exchange, the other way too. Every byte is
// read and then written by the same block, so neither side needs spare room.
#include <algorithm>

#include "decoder.cuh"
#include "nibble_expert_cache.h"
#include "strip_order.cuh"

namespace nibble {
namespace moving {

constexpr int kThreads = 128;
// Enough to fill the bus both ways, and so few that an exchange with nothing to do costs little.
constexpr int kBlocks = 128;
// A block takes a chunk of so many vectors at a time, a piece for each thread.
constexpr int kPieceVectors = kPieceBytes / sizeof(uint4), kChunkVectors = kThreads * kPieceVectors;
// Those of NibbleWeights, in their order.
constexpr int kArrays = 5;

__host__ __device__ inline const void* array_of(const NibbleWeights& weights, int array) {
  const void* const arrays[kArrays] = {weights.values, weights.scales, weights.zeros, weights.multipliers,
                                       weights.biases};
  return arrays[array];
}

// One expert's, in one array.
__host__ __device__ inline int64_t vectors_of(const NibbleWeights& weights, const NibbleCoding& coding, int array) {
  const int channel_bytes[kArrays] = {weights.depth / 8 * coding.bits, 2 * weights.groups, weights.groups, 4, 4};
  return array_of(weights, array) ? int64_t{weights.channels} * channel_bytes[array] / sizeof(uint4) : 0;
}

// One expert's, in all arrays.
__host__ __device__ inline int chunks_of(const NibbleWeights& weights, const NibbleCoding& coding) {
  int chunks = 0;
#pragma unroll
  for (int array = 0; array < kArrays; ++array) chunks += ceil_div(vectors_of(weights, coding, array), kChunkVectors);
  return chunks;
}

// The same vectors of two experts. The device's may have fewer channels.
struct Chunk {
  uint4* host;
  uint4* device;
  int count;
  bool is_values;
};

__device__ __forceinline__ Chunk find_chunk(const NibbleWeights& host, const NibbleWeights& device,
                                            const NibbleCoding& coding, NibbleSwap experts, int index) {
  Chunk chunk{};
#pragma unroll
  for (int array = 0; array < kArrays; ++array) {
    const int64_t vectors = vectors_of(device, coding, array), first = int64_t{index} * kChunkVectors;
    const auto start = [&](const NibbleWeights& weights, int expert) {
      const int64_t offset = expert * vectors_of(weights, coding, array) + first;
      return static_cast<uint4*>(const_cast<void*>(array_of(weights, array))) + offset;
    };
    if (index >= 0 && first < vectors) {
      const int count = min(vectors - first, int64_t{kChunkVectors});
      chunk = {start(host, experts.host), start(device, experts.device), count, array == 0};
    }
    index -= ceil_div(vectors, kChunkVectors);
  }
  return chunk;
}

__device__ __forceinline__ uint4& staged(int vector) { return shared<uint4>(vector * sizeof(uint4)); }

// Turns the staged values into the device's order and, in an exchange, stages the device's in the host's.
template <bool kExchanges, int kBits>
__device__ __forceinline__ void turn_values(const Chunk& chunk, const StripOrder<kBits>& order) {
  __syncthreads();
  if (threadIdx.x * kPieceVectors < chunk.count) {
    const StripPiece demoted = kExchanges ? order.load_as_gpu(chunk.device, threadIdx.x) : StripPiece{};
    StripPiece promoted;
#pragma unroll
    for (int i = 0; i < kPieceWords; ++i) {
      // Eight pieces share eight lines, and each has two words of every line.
      uint32_t& word = shared<uint32_t>((threadIdx.x / 8 * 128 + i / 2 * 16 + threadIdx.x % 8 * 2 + i % 2) * 4);
      promoted.words[i] = word;
      if (kExchanges) word = demoted.words[i];
    }
    order.emit_as_gpu(promoted,
                      [&](int i, uint4 four) { store_early(chunk.device + order.vector_at(threadIdx.x, i), four); });
  }
  __syncthreads();
}

// The host's side passes through shared memory, so that it crosses the bus in whole lines.
template <bool kExchanges>
__device__ __forceinline__ void move(const Chunk& chunk, const NibbleCoding& coding) {
  uint4 vectors[kPieceVectors] = {};
#pragma unroll
  for (int i = 0, at = threadIdx.x; i < kPieceVectors; ++i, at += kThreads) {
    if (at < chunk.count) vectors[i] = __ldcv(chunk.host + at);  // Both fresh and early.
  }
#pragma unroll
  for (int i = 0, at = threadIdx.x; i < kPieceVectors; ++i, at += kThreads) {
    const bool is_plain = !chunk.is_values && at < chunk.count;
    staged(at) = kExchanges && is_plain ? load(chunk.device + at) : vectors[i];
    if (is_plain) store_early(chunk.device + at, vectors[i]);
  }
  // The order of codes does not depend on the depth.
  if (chunk.is_values && coding.bits == 4) turn_values<kExchanges>(chunk, StripOrder<4>(0, coding.is_fp4, coding.type));
  if (chunk.is_values && coding.bits == 8) turn_values<kExchanges>(chunk, StripOrder<8>(0, false, coding.type));
  if constexpr (kExchanges) {
    for (int at = threadIdx.x; at < chunk.count; at += kThreads) store(chunk.host + at, staged(at));
  }
}

__global__ void __launch_bounds__(kThreads)
    exchange_kernel(const __grid_constant__ NibbleExchange exchange, int blocks) {
  follow_previous();
  const NibbleSwap swap{load(&exchange.swap->host), load(&exchange.swap->device)};
  if (swap.host < 0) return;
  for (int index = 0; index < 2; ++index) {
    const NibbleCoding& coding = exchange.codings[index];
    for (int chunk = blockIdx.x, chunks = chunks_of(exchange.host[index], coding); chunk < chunks; chunk += blocks) {
      move<true>(find_chunk(exchange.host[index], exchange.device[index], coding, swap, chunk), coding);
    }
  }
}

// The blocks take the chunks of one expert after another in turn. They start while FC1 of the device's experts runs.
__global__ void __launch_bounds__(kThreads) fetch_kernel(const __grid_constant__ NibbleFetch fetch, int blocks) {
  const int chunks = chunks_of(fetch.device, fetch.coding);
  for (int slot = 0, chunk = blockIdx.x; slot < fetch.tiles.tile_slots; ++slot) {
    const NibbleTile* const tile = fetch.tiles.tiles + slot;
    const int rows = load_early(&tile->rows), place = load_early(fetch.tiles.places + load_early(&tile->expert));
    if (rows == 0 || place >= fetch.tiles.host_places) continue;
    for (; chunk < chunks; chunk += blocks)
      move<false>(find_chunk(fetch.host, fetch.device, fetch.coding, {place, slot}, chunk), fetch.coding);
    chunk -= chunks;
  }
  follow_previous();
}

}  // namespace moving

cudaError_t launch_exchange(const NibbleExchange& exchange, const Target& target) {
  using namespace moving;
  const int blocks = std::min(chunks_of(exchange.host[0], exchange.codings[0]), kBlocks);
  return launch<exchange_kernel>(target, blocks, kThreads, kThreads * kPieceBytes, exchange, blocks);
}

cudaError_t launch_fetch(const NibbleFetch& fetch, const Target& target) {
  using namespace moving;
  const int blocks = std::min(chunks_of(fetch.device, fetch.coding), kBlocks);
  return launch<fetch_kernel>(target, blocks, kThreads, kThreads * kPieceBytes, fetch, blocks);
}

}  // namespace nibble

NIBBLE_ENTRY(exchange, NibbleExchange, "exchanging experts")
NIBBLE_ENTRY(fetch, NibbleFetch, "fetching experts")
