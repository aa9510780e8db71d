// With few tokens, each block of a grouped GEMM finds its expert and rows in the logits, which saves the routing
// launch and its tables. A route's row is then its own number, token * top_k + rank.
#pragma once

#include "tile.cuh"
#include "top_k.cuh"

namespace nibble {

// What route_own_tile's array takes from a block, whose dynamic shared memory follows it at a multiple of 128 bytes.
template <int kRows>
constexpr int kSelfRoutingBytes = ((2 * kRows + 1) * sizeof(int) + 127) / 128 * 128;

// A block's slot is an expert or, if they are fewer, a route. The first route to an expert then serves them all.
template <int kRows, int kWarps, int kPerLane>
__device__ __forceinline__ Tile route_slot(const NibbleChoice& choice, int slot, bool cached, int* shared) {
  constexpr int kTurns = ceil_div(kRows, kWarps);
  const int lane = threadIdx.x % 32, warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  int *ranks = shared, *rows = shared + kRows, *chosen = shared + 2 * kRows;
  const bool by_route = choice.tokens * choice.top_k < choice.experts, is_alone = by_route && choice.tokens == 1;
  Logits<kPerLane> logits[kTurns];
#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    if (!is_alone && turn * kWarps + warp < choice.tokens) logits[turn].fetch(choice, turn * kWarps + warp, cached);
  }

  const int owner = by_route && !is_alone ? slot / choice.top_k : 0;
  int expert = slot;
  if (by_route) {
    if (warp == kWarps - 1) {
      Logits<kPerLane> own;
      own.fetch(choice, owner, cached);
      own.decode(choice, choice.type);
#pragma unroll 1
      for (int rank = owner * choice.top_k; rank <= slot; ++rank) expert = own.take().expert;
      if (lane == 0) *chosen = expert, rows[0] = slot;
    }
    __syncthreads();
    expert = *chosen;
    if (is_alone) return {expert, 0, 1, 0, rows};
  }

#pragma unroll
  for (int turn = 0; turn < kTurns; ++turn) {
    if (turn * kWarps + warp >= choice.tokens) continue;
    logits[turn].decode(choice, choice.type);
    const int rank = logits[turn].rank(expert);
    if (lane == 0) ranks[turn * kWarps + warp] = rank;
  }
  __syncthreads();
  const int rank = lane < choice.tokens ? ranks[lane] : choice.top_k;
  const unsigned members = __ballot_sync(kAllLanes, rank < choice.top_k);
  if (members == 0 || members % (1u << owner) != 0) return {};
  if (warp == 0 && rank < choice.top_k) rows[__popc(members % (1u << lane))] = lane * choice.top_k + rank;
  __syncthreads();
  return {expert, 0, __popc(members), 0, rows};
}

template <int kPerLane>
__device__ __forceinline__ int chosen_expert(const NibbleChoice& choice, int rank) {
  Logits<kPerLane> logits;
  logits.fetch(choice, 0);
  logits.score(choice);
  int expert = 0;
#pragma unroll 1
  for (int i = 0; i <= rank; ++i) expert = logits.take().expert;
  return expert;
}

// What only a lone token may have is kept out of route_slot, whose every instruction delays the first load.
__device__ __forceinline__ Tile route_lone_slot(const NibbleChoice& choice, int slot, int* shared) {
  const int first_shared = choice.top_k - choice.shared;
  if (slot >= first_shared) return {choice.experts + slot - first_shared, slot, 1, 0};
  if (threadIdx.x < 32) {
    *shared = choice.experts <= 8 * 32 ? chosen_expert<8>(choice, slot)
                                       : chosen_expert<NIBBLE_LONE_TOKEN_EXPERTS / 32>(choice, slot);
  }
  __syncthreads();
  return {*shared, slot, 1, 0};
}

template <int kRows, int kChannels, int kWarps>
__device__ __forceinline__ Tile route_own_tile(const NibbleGemm& gemm, bool cached) {
  static_assert(NIBBLE_SELF_ROUTED_EXPERTS == 4 * 32);
  __shared__ int shared[2 * kRows + 1];
  static_assert(sizeof shared <= kSelfRoutingBytes<kRows>);
  const unsigned per_slot = ceil_div(gemm.weights.channels, kChannels), slot = blockIdx.x / per_slot;
  const NibbleChoice& choice = gemm.choice;
  const bool is_plain = !choice.shared && choice.mode != NIBBLE_ROUTE_SIGMOID;
  Tile tile = is_plain && choice.experts <= 32       ? route_slot<kRows, kWarps, 1>(choice, slot, cached, shared)
              : is_plain && choice.experts <= 4 * 32 ? route_slot<kRows, kWarps, 4>(choice, slot, cached, shared)
                                                     : route_lone_slot(choice, slot, shared);
  tile.first_channel = blockIdx.x % per_slot * kChannels;
  return tile;
}

}  // namespace nibble
