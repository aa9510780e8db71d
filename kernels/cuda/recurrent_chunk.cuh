// A chunk of a recurrence's tokens: what is recorded of it, and how its rows reach shared memory.
//
// With Q, K and V the chunk's rows as they are stored, and S the state before it:
//
//   U = mix * (V - recall * K S);  output = read * Q S + attend * U;  the next S = total * S + K^T (write * U)
//
// `mix` and `attend` are lower triangles, and `recall`, `read` and `write` are diagonal. They hold every decay, rate
// and norm, and do not depend on S. Without `corrects`, U is V.
#pragma once

#include "recurrent_sequence.cuh"

namespace nibble {
namespace chunking {

using namespace recurrent;

constexpr int kTokens = NIBBLE_CHUNK_TOKENS, kWarps = 4, kThreads = 32 * kWarps;
using Chunk = Piece<kTokens>;
// A tensor core's right operand is 8 by 8 floats.
constexpr int kTileSide = 8, kTokenTiles = kTokens / kTileSide, kKeyTiles = kMaxKeySize / kTileSide;

// Where a triangle has a tile, in floats. Each is row-major.
__host__ __device__ constexpr int tile_at(int row, int column) {
  return (row * (row + 1) / 2 + column) * kTileSide * kTileSide;
}

// The parts of a record, in floats.
constexpr int kRecall = 0, kRead = kTokens, kWrite = 2 * kTokens, kTotal = 3 * kTokens, kAttend = 4 * kTokens;
constexpr int kMix = kAttend + tile_at(kTokenTiles, 0), kRecordFloats = kMix + tile_at(kTokenTiles, 0);
static_assert(kRecordFloats == NIBBLE_CHUNK_FLOATS);

// A chunk's rows of `kWidth` elements in shared memory. The padding puts neighbouring rows in different banks.
template <int kType, int kWidth>
struct Rows {
  static constexpr int kPitch = kWidth * bytes_of(kType) + 16, kBytes = kTokens * kPitch;

  // Starts to copy `size` elements from `column` on, of `count` rows from `first` on. The rest become zeros.
  static __device__ __forceinline__ void start(int to, const NibbleByToken& array, int64_t first, int count, int column,
                                               int size) {
    constexpr int kPerPiece = 16 / bytes_of(kType), kPieces = kWidth / kPerPiece;
    const int piece = threadIdx.x % kPieces;
    const bool is_inside = piece * kPerPiece < size;
    const char* from = static_cast<const char*>(array.data) + (first * array.stride + column) * bytes_of(kType);
    from += is_inside ? piece * 16 : 0;
#pragma unroll
    for (int turn = 0; turn < kTokens * kPieces / kThreads; ++turn) {
      const int row = turn * (kThreads / kPieces) + threadIdx.x % kThreads / kPieces;
      start_copy(to + row * kPitch + piece * 16, from + (row < count ? row : 0) * array.stride * bytes_of(kType),
                 is_inside && row < count);
    }
  }
};

template <int kType>
using Keys = Rows<kType, kMaxKeySize>;

// Starts to copy the keys that `head` reads, and behind them its queries.
template <int kType>
__device__ __forceinline__ void start_keys(int to, const NibbleRecurrence& r, int head, int64_t first, int count) {
  const int key_head = head / (r.heads / r.key_heads), query_head = head / (r.heads / r.query_heads);
  Keys<kType>::start(to, r.key, first, count, key_head * r.key_size, r.key_size);
  Keys<kType>::start(to + Keys<kType>::kBytes, r.query, first, count, query_head * r.key_size, r.key_size);
}

}  // namespace chunking
}  // namespace nibble
