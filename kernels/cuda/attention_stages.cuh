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
  static constexpr int kRowWarps = kRows / 16, kColumnWarps = !kDecodes || !kIsWide ? 1 : kHeadDim == 256 ? 2 : 4;
  static constexpr int kKeyWarps = kDecodes ? std::min(4, (kType == NIBBLE_F32 ? 4 : 8) / kColumnWarps) : 1;
  static constexpr int kThreads = 32 * kRowWarps * kKeyWarps * kColumnWarps;
  static constexpr int kWarpKeys = (kDecodes ? (kHeadDim == 64 ? 64 : 32) : (kIsWide ? 64 : 128)) / bytes_of(kType);
  static constexpr int kTileKeys = kKeyWarps * kWarpKeys;
  // On one multiprocessor, as far as registers go.
  static constexpr int kBlocks = kHeadDim == 64 ? 3 : kThreads == 128 ? 2 : 1;

  // A query's row in shared memory is 16 bytes longer than a head, which spreads eight of them over all banks.
  static constexpr int kHeadBytes = kHeadDim * bytes_of(kType), kRowBytes = kHeadBytes + 16;
  static constexpr int kTileBytes = kTileKeys * kHeadBytes;
  static constexpr int kPartialPitch = (kHeadDim + 8) * sizeof(float);
  // Shared memory has the queries, each with its sink in its padding; then an appended key and value; then the stages,
  // which the warps' results replace in the end. A stage has a tile of keys, and one of values unless those are the
  // same.
  static constexpr int kSinksAt = kHeadDim * bytes_of(kType), kAppendedAt = kRows * kRowBytes;
  static constexpr int kStagesAt = ceil_div(kAppendedAt + (kDecodes ? 2 * kRowBytes : 0), 128) * 128;
  static constexpr int kLeastStages = kDecodes ? 1 : 2;

  static constexpr int shared_bytes(int tiles) {
    return kStagesAt + std::max(tiles * kTileBytes, kKeyWarps * kRows * kPartialPitch);
  }

  // Where a byte of a tile's row lies. These rows are spread by exchanging their chunks of 16 bytes, since copies to
  // padded ones would straddle lines, which costs a twentieth of the bandwidth.
  static __device__ int in_tile(int row, int at) { return row * kHeadBytes + (at ^ row % 8u * 16); }

  // Two, unless a split is a single tile or the GPU lacks the room. More do not pay.
  static int count_stages(const NibbleAttention& a, const Cache& cache, int room) {
    const int longest = std::min(a.window, a.window_cache ? cache.rows : a.capacity);
    const int keys = std::max(ceil_div(longest, a.splits), std::min(longest, a.split_keys));
    return keys > kTileKeys && shared_bytes(2 * cache.parts()) <= room ? 2 : kLeastStages;
  }
};

// One block's rows of the cache.
struct Split {
  int sequence, kv_head;
  int first, end;
  int end_stored;  // one less than `end` in a block that appends
};

template <class Form>
class KeyStages {
  static constexpr int kType = Form::kType, kTileKeys = Form::kTileKeys, kRowBytes = Form::kRowBytes;
  // Each of a row's lanes copies chunks of 16 bytes.
  static constexpr int kLanes = std::max(8, Form::kThreads / kTileKeys), kRowsAtOnce = Form::kThreads / kLanes;
  static constexpr int kHeadBytes = Form::kHeadBytes;
  static_assert(kHeadBytes % (16 * kLanes) == 0 && kTileKeys % kRowsAtOnce == 0 && kRowsAtOnce % 8 == 0);

 public:
  __device__ __forceinline__ KeyStages(const NibbleAttention& a, const Cache& cache, const Split& split, int count)
      : a_(a), cache_(cache), split_(split), count_(count), walk_(a, cache, split.sequence, {split.first, split.end}) {}

  __device__ __forceinline__ int count() const { return Form::kDecodes ? count_ : 2; }
  __device__ __forceinline__ int keys_at(int stage) const {
    return Form::kStagesAt + stage * cache_.parts() * Form::kTileBytes;
  }
  __device__ __forceinline__ int values_at(int stage) const { return keys_at(stage + 1) - Form::kTileBytes; }

  __device__ __forceinline__ void start_all() {
#pragma unroll 1
    for (int stage = 0; stage < count(); ++stage) start(stage, split_.first + stage * kTileKeys);
  }

  // Tiles start in their order. Past the split's end the group of copies is empty, so none is in flight after the last.
  __device__ __forceinline__ void start(int stage, int first_key) {
    if (first_key < split_.end) {
      const bool is_plain = a_.is_aligned && a_.head_dim == Form::kHeadDim;
      is_plain ? start_tile<true>(keys_at(stage), first_key) : start_tile<false>(keys_at(stage), first_key);
      walk_.advance(first_key + kTileKeys, kTileKeys);
    }
    commit_copies();
  }

  // Brings into the L2 cache what start_all() will copy.
  __device__ __forceinline__ void prefetch_all() const {
    constexpr int kLine = 128 / bytes_of(kType), kRowThreads = std::max(Form::kThreads / kTileKeys, 1);
    static_assert(Form::kThreads == kRowThreads * kTileKeys || !Form::kDecodes);
#pragma unroll 1
    for (int stage = 0; stage < count(); ++stage) {
      const int key = split_.first + stage * kTileKeys + threadIdx.x / kRowThreads, page = walk_.page_of(key);
      if (key >= split_.end_stored || !cache_.has(page)) continue;
#pragma unroll 1
      for (int column = threadIdx.x % kRowThreads * kLine; column < a_.head_dim; column += kRowThreads * kLine) {
        const int64_t index = cache_.index_of(page, split_.kv_head, key) + column;
        prefetch(cache_.keys, kType, index);
        if (!cache_.has_keys_only()) prefetch(cache_.values, kType, index);
      }
    }
  }

  __device__ __forceinline__ Holes holes_from(int key) const { return walk_.holes_from(key); }

  // The whole block calls it, for the oldest stage.
  __device__ __forceinline__ void await(int stage, int first_key) const {
    if (count() == 1) await_copies<0>();
    await_copies<1>();
    const int row = split_.end_stored - first_key;
    if (Form::kDecodes && split_.end_stored < split_.end && row < kTileKeys) place_appended(stage, row);
    __syncthreads();
  }

 private:
  // The stages do not wait for the new row. The threads that have put zeros in its place replace those.
  __device__ __forceinline__ void place_appended(int stage, int row) const {
    if (row % kRowsAtOnce != static_cast<int>(threadIdx.x / kLanes)) return;
#pragma unroll 1
    for (int part = 0; part < cache_.parts(); ++part) {
      const int lane_at = threadIdx.x % kLanes * 16, from = Form::kAppendedAt + part * kRowBytes + lane_at;
      const int to = keys_at(stage) + part * Form::kTileBytes + Form::in_tile(row, lane_at);
#pragma unroll
      for (int at = 0; at < kHeadBytes; at += 16 * kLanes) shared<uint4>(to + at) = shared<uint4>(from + at);
    }
  }

  // Zeros stand for all that lies past the split or the head, or on no page: it may be NaN or not exist.
  template <bool kIsPlain>
  __device__ __forceinline__ void start_tile(int keys_at, int first_key) const {
    const int first_row = threadIdx.x / kLanes, lane_at = threadIdx.x % kLanes * 16;
    const uint32_t head_bytes = kIsPlain ? kHeadBytes : a_.head_dim * bytes_of(kType);
    const auto start_row = [&](int row) {
      const int key = first_key + first_row + row, page = walk_.page_of(key);
      const int to = keys_at + Form::in_tile(first_row, lane_at) + row * kHeadBytes;
      const bool exists = key < split_.end_stored && cache_.has(page);
      const uint32_t number = cache_.number_of(page, split_.kv_head, key);
      const uint64_t offset = uint64_t{number & -uint32_t{exists}} * head_bytes;  // A choice would be a branch.
      const auto start_part = [&](int to, const void* pool) {
        const char* const from = static_cast<const char*>(pool) + offset;
        kIsPlain ? start_whole(to, from + lane_at, exists) : start_padded(to, from, lane_at, exists);
      };
      start_part(to, cache_.keys);
      if (!cache_.has_keys_only()) start_part(to + Form::kTileBytes, cache_.values);
    };
    if constexpr (kIsPlain) {
#pragma unroll
      for (int row = 0; row < kTileKeys; row += kRowsAtOnce) start_row(row);
    } else {
#pragma unroll 1
      for (int row = 0; row < kTileKeys; row += kRowsAtOnce) start_row(row);
    }
  }

  static __device__ __forceinline__ void start_whole(int to, const char* from, bool exists) {
#pragma unroll
    for (int at = 0; at < kHeadBytes; at += 16 * kLanes) start_copy(to + at, from + at, exists);
  }

  __device__ __forceinline__ void start_padded(int to, const char* row, int lane_at, bool exists) const {
#pragma unroll 1
    for (int at = 0; at < kHeadBytes; at += 16 * kLanes) {
      const bool is_read = exists && lane_at + at < a_.head_dim * bytes_of(kType);
      if (a_.is_aligned) {
        start_copy(to + at, is_read ? row + lane_at + at : row, is_read);
      } else {
        const Vec chunk = fetch(row + lane_at + at, kType, 0, is_read ? 16 / bytes_of(kType) : 0);
        shared<uint4>(to + at) = {chunk.words[0], chunk.words[1], chunk.words[2], chunk.words[3]};
      }
    }
  }

  const NibbleAttention& a_;
  const Cache& cache_;
  const Split split_;
  const int count_;
  PageWalk walk_;
};

}  // namespace nibble::attending
