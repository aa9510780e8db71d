// The way into attention's Hopper kernel. The mock GPU has a stand-in for it.
#pragma once

#include "attention_softmax.cuh"

namespace nibble::attending {

// `cache` has this step's keys and values too.
cudaError_t attend_on_hopper(const NibbleAttention& a, const Cache& cache, const Target& target);

}  // namespace nibble::attending
