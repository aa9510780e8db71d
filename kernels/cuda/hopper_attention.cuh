// What attention uses beyond that which every GPU has. The mock GPU has stand-ins for it.
#pragma once

#include "attention_softmax.cuh"

namespace nibble::attending {

// The most shared memory that the device gives a block.
cudaError_t find_shared_bytes(const Target& target, int& bytes);

// Of a tile of queries.
int rows_on_hopper(const NibbleAttention& a);

// `cache` has this step's keys and values too.
cudaError_t attend_on_hopper(const NibbleAttention& a, const Cache& cache, const Tiles& tiles, const Target& target);

}  // namespace nibble::attending
