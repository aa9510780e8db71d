// The sizes of attention's blocks, and the ring of stages through which their keys and values arrive.
#pragma once

#include <algorithm>

#include "attention_heads.cuh"

namespace nibble::attending {

// With 64 rows each warp has 16 of them. With 16 rows all warps have those, and share out the keys; and also the
// columns of a wide head, whose sums one warp's registers could not hold.
template <int kElementType, int kHeadSize, int kTileRows>
struct BlockForm {
  static constexpr int kType = kElementType, kHeadDim = kHeadSize, kRows = kTileRows;
  static constexpr bool kDecodes = kRows == 16, kIsWide = kHeadDim > 128;
  static constexpr int kRowWarps = kRows / 16, kColumnWarps = kDecodes && kIsWide ? 4 : 1;
  static constexpr int kKeyWarps = !kDecodes ? 1 : !kIsWide ? 4 : kType == NIBBLE_F32 ? 1 : 2;
  static constexpr int kThreads = 32 * kRowWarps * kKeyWarps * kColumnWarps;
  static constexpr int kWarpKeys = (kDecodes ? 32 : kIsWide ? 64 : 128) / bytes_of(kType);
  static constexpr int kTileKeys = kKeyWarps * kWarpKeys;
  // A stage has a tile of keys and one of values. Where the keys stand for both, there are twice as many stages.
  static constexpr int kStages = kHeadDim > 256 ? 1 : 2;
  // On one multiprocessor, as far as registers go.
  static constexpr int kBlocks = kHeadDim == 64 ? 3 : kHeadDim <= 256 ? 2 : 1;

  // Rows in shared memory are 16 bytes longer than a head, which spreads eight of them over all banks.
  static constexpr int kRowBytes = kHeadDim * bytes_of(kType) + 16, kTileBytes = kTileKeys * kRowBytes;
  static constexpr int kPartialPitch = (kHeadDim + 8) * sizeof(float);
  // Shared memory has the stages, which the warps' results replace in the end; then the queries, each with its sink in
  // its padding; then an appended key and value.
  static constexpr int kQueriesAt = std::max(2 * kStages * kTileBytes, kKeyWarps * kRows * kPartialPitch);
  static constexpr int kSinksAt = kQueriesAt + kHeadDim * bytes_of(kType);
  static constexpr int kAppendedAt = kQueriesAt + kRows * kRowBytes;
  static constexpr int kSharedBytes = kAppendedAt + (kDecodes ? 2 * kRowBytes : 0);
  static_assert(kSharedBytes <= kMaxSharedBytes);

  static __host__ __device__ int count_tiles(const NibbleAttention& a) {
    return ceil_div(a.tokens * (a.heads / a.kv_heads), kRows);
  }
};

// One block's rows of the cache.
struct Split {
  int64_t head;  // the first element of its key head
  int first, end;
  int end_stored;  // one less than `end` in a block that appends
};

template <class Form>
class KeyStages {
  static constexpr int kType = Form::kType, kTileKeys = Form::kTileKeys, kRowBytes = Form::kRowBytes;
  // Each of a row's lanes copies chunks of 16 bytes.
  static constexpr int kLanes = std::max(8, Form::kThreads / kTileKeys), kRowsAtOnce = Form::kThreads / kLanes;
  static constexpr int kHeadBytes = Form::kHeadDim * bytes_of(kType);
  static_assert(kHeadBytes % (16 * kLanes) == 0 && kTileKeys % kRowsAtOnce == 0);

 public:
  __device__ __forceinline__ KeyStages(const NibbleAttention& a, const Cache& cache, const Split& split)
      : a_(a), cache_(cache), split_(split) {}

  __device__ __forceinline__ int parts() const { return cache_.has_keys_only() ? 1 : 2; }
  __device__ __forceinline__ int count() const { return cache_.has_keys_only() ? 2 * Form::kStages : Form::kStages; }
  __device__ __forceinline__ int keys_at(int stage) const { return stage * parts() * Form::kTileBytes; }
  __device__ __forceinline__ int values_at(int stage) const { return keys_at(stage + 1) - Form::kTileBytes; }

  __device__ __forceinline__ void start_all() const {
#pragma unroll 1
    for (int stage = 0; stage < count(); ++stage) start(stage, split_.first + stage * kTileKeys);
  }

  // Past the split's end the group of copies is empty, so none is in flight after the last tile.
  __device__ __forceinline__ void start(int stage, int first_key) const {
    if (first_key < split_.end) {
      start_tile(cache_.keys, first_key, keys_at(stage));
      if (!cache_.has_keys_only()) start_tile(cache_.values, first_key, values_at(stage));
    }
    commit_copies();
  }

  // Brings into the L2 cache what start_all() will copy.
  __device__ __forceinline__ void prefetch_all() const {
    constexpr int kLine = 128 / bytes_of(kType);
    const int elements = min(split_.end_stored - split_.first, count() * kTileKeys) * a_.head_dim;
    for (int at = threadIdx.x * kLine; at < elements; at += Form::kThreads * kLine) {
      prefetch(cache_.keys, kType, index_of(split_.first) + at);
      if (!cache_.has_keys_only()) prefetch(cache_.values, kType, index_of(split_.first) + at);
    }
  }

  // The whole block calls it, for the oldest stage.
  __device__ __forceinline__ void await(int stage, int first_key) const {
    if (cache_.has_keys_only()) {
      await_copies<2 * Form::kStages - 1>();
    } else {
      await_copies<Form::kStages - 1>();
    }
    const int row = split_.end_stored - first_key;
    if (Form::kDecodes && split_.end_stored < split_.end && row < kTileKeys) place_appended(stage, row);
    __syncthreads();
  }

  __device__ __forceinline__ int64_t index_of(int row) const { return split_.head + int64_t{row} * a_.head_dim; }

 private:
  // The stages do not wait for the new row. The threads that have put zeros in its place replace those.
  __device__ __forceinline__ void place_appended(int stage, int row) const {
    if (row % kRowsAtOnce != static_cast<int>(threadIdx.x / kLanes)) return;
#pragma unroll 1
    for (int part = 0; part < parts(); ++part) {
      const int lane_at = threadIdx.x % kLanes * 16, from = Form::kAppendedAt + part * kRowBytes + lane_at;
      const int to = keys_at(stage) + part * Form::kTileBytes + row * kRowBytes + lane_at;
#pragma unroll
      for (int at = 0; at < kHeadBytes; at += 16 * kLanes) shared<uint4>(to + at) = shared<uint4>(from + at);
    }
  }

  // Zeros stand for all that lies past the split or the head, which may be NaN or not exist.
  __device__ __forceinline__ void start_tile(const void* array, int first_key, int tile_at) const {
    constexpr int kRowChunks = kHeadBytes / 16 / kLanes, kChunks = kTileKeys / kRowsAtOnce * kRowChunks;
    const int first_row = threadIdx.x / kLanes, lane_at = threadIdx.x % kLanes * 16;
    const int rows = split_.end_stored - first_key - first_row, row_bytes = a_.head_dim * bytes_of(kType);
    const char* first = static_cast<const char*>(array) + index_of(first_key + first_row) * bytes_of(kType) + lane_at;
    const auto with_chunk = [&](int i, auto copy) {
      const int row = i / kRowChunks * kRowsAtOnce, at = i % kRowChunks * 16 * kLanes;
      copy(tile_at + (first_row + row) * kRowBytes + lane_at + at, first + row * row_bytes + at,
           row < rows && lane_at + at < row_bytes);
    };
    if (reinterpret_cast<uintptr_t>(array) % 16 == 0) {
#pragma unroll
      for (int i = 0; i < kChunks; ++i) {
        with_chunk(i, [&](int to, const char* from, bool exists) { start_copy(to, exists ? from : array, exists); });
      }
      return;
    }
#pragma unroll 1
    for (int i = 0; i < kChunks; ++i) {
      with_chunk(i, [](int to, const char* from, bool exists) {
        const Vec chunk = fetch(from, kType, 0, exists ? 16 / bytes_of(kType) : 0);
        shared<uint4>(to) = {chunk.words[0], chunk.words[1], chunk.words[2], chunk.words[3]};
      });
    }
  }

  const NibbleAttention& a_;
  const Cache& cache_;
  const Split split_;
};

}  // namespace nibble::attending
