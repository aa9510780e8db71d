// One block's share of attention: a tile of the queries that read one key head, against one split of their context.
//
// A tile's rows count through [token][head of the group]. With 64 rows each warp has 16 of them. With 16 rows all warps
// have those, and share out the keys.
#pragma once

#include "attention_warp.cuh"

namespace nibble::attending {

template <int kType, int kHeadDim, int kRows>
class BlockAttention {
  static constexpr int kRowWarps = kRows / 16, kKeyWarps = kThreads / 32 / kRowWarps;
  static constexpr int kTileKeys = 128 / bytes_of(kType), kWarpKeys = kTileKeys / kKeyWarps;
  static constexpr bool kDecodes = kRows == 16;
  static constexpr int kRowLanes = kHeadDim / kVecSize;
  using Warp = WarpAttention<kType, kHeadDim, kWarpKeys>;

  // Shared memory has two stages of keys and values, which the warps' results replace in the end; then the queries,
  // each with its sink in its padding; then an appended key and value.
  static constexpr int kRowBytes = kPitch<kType, kHeadDim>, kTileBytes = kTileKeys * kRowBytes;
  static constexpr int kQueriesAt = 4 * kTileBytes, kSinksAt = kQueriesAt + kHeadDim * bytes_of(kType);
  static constexpr int kAppendedAt = kQueriesAt + kRows * kRowBytes;
  static_assert(kKeyWarps * kRows * Warp::kPartialPitch <= kQueriesAt);

 public:
  static constexpr int kSharedBytes = kAppendedAt + (kDecodes ? 2 * kRowBytes : 0);

  static __host__ __device__ int count_tiles(const NibbleAttention& a) {
    return ceil_div(a.tokens * (a.heads / a.kv_heads), kRows);
  }

  // With `appends` there is one token and one tile of 16 rows, and the split that reads the token's row also writes it.
  // A window cache is then at least twice its window, so that rows which move do not land on any that are read.
  __device__ __forceinline__ BlockAttention(const NibbleAttention& a, const Cache& cache, bool appends)
      : a_(a), cache_(cache), group_(a.heads / a.kv_heads) {
    const bool is_aligned =
        (reinterpret_cast<uintptr_t>(cache.keys) | reinterpret_cast<uintptr_t>(cache.values)) % 16 == 0;
    starts_early_ = kDecodes && appends && a.past_is_older && is_aligned;
    const int cache_heads = a.batch * a.kv_heads;
    split_ = blockIdx.x % a.splits;
    cache_head_ = blockIdx.x / a.splits % cache_heads;
    batch_ = cache_head_ / a.kv_heads;
    // Later tiles have more keys, so they start first.
    first_row_ = (count_tiles(a) - 1 - blockIdx.x / a.splits / cache_heads) * kRows;
    sequence_ = find_sequence(a, batch_);

    const int first_token = first_row_ / group_;
    const int end_token = min((first_row_ + kRows - 1) / group_ + 1, sequence_.fresh);
    const int first = max(sequence_.held + first_token + 1 - a.window, 0);
    const int end = first_token < end_token ? sequence_.held + end_token : first;
    // With this floor the keys are cut alike whatever the capacity, which the number of splits follows.
    const int split_keys = max(ceil_div(ceil_div(end - first, kTileKeys), a.splits) * kTileKeys, a.split_keys);
    first_key_ = min(first + split_ * split_keys, end);
    end_key_ = min(first_key_ + split_keys, end);
    end_stored_ = appends && first_key_ <= sequence_.held ? min(sequence_.held, end_key_) : end_key_;
    evicted_ = appends ? sequence_.held + 1 - rows_held(a, sequence_.past + 1) : 0;
  }

  // A decode step is a chain of dependent reads, of lines that the weights have pushed out of the cache.
  __device__ __forceinline__ void prefetch_inputs() const {
    constexpr int kLine = 128 / bytes_of(kType);
    if (starts_early_) start_both_stages();
    const int elements = starts_early_ ? 0 : min(end_stored_ - first_key_, 2 * kTileKeys) * a_.head_dim;
    for (int at = threadIdx.x * kLine; at < elements; at += kThreads * kLine) {
      prefetch(cache_.keys, kType, cache_index(first_key_) + at);
      prefetch(cache_.values, kType, cache_index(first_key_) + at);
    }
    const int row = first_row_ + threadIdx.x / kRowLanes, token = row / group_;
    const int column = threadIdx.x % kRowLanes * kVecSize, angles = a_.rotary_size / 2;
    if (token >= sequence_.fresh || column >= a_.head_dim) return;
    prefetch(a_.sinks, kType, head_of(row));
    prefetch(a_.query_gain, kType, column);
    prefetch(a_.key_gain, kType, column);
    if (column >= angles) return;
    prefetch(a_.cosines, kType, int64_t{sequence_.past + token} * angles + column);
    prefetch(a_.sines, kType, int64_t{sequence_.past + token} * angles + column);
  }

  __device__ __forceinline__ void run() const {
    const bool appends = kDecodes && end_stored_ < end_key_, is_last_warp = threadIdx.x >= kThreads - 32;
    if (!starts_early_) start_both_stages();
    load_queries();
    if (appends && is_last_warp) append();
    __syncthreads();

    const int row_warp = threadIdx.x / 32 % kRowWarps, key_warp = threadIdx.x / 32 / kRowWarps;
    const int row = first_row_ + row_warp * 16 + threadIdx.x % 32 / 4;
    const Visible visible[2] = {visible_to(row), visible_to(row + 8)};
    Warp warp(kQueriesAt + row_warp * 16 * kRowBytes);
    for (int key = first_key_, stage = 0; key < end_key_; key += kTileKeys, stage ^= 1) {
      await_copies<1>();
      __syncthreads();
      if (appends && key + kTileKeys >= end_key_) {
        if (is_last_warp) place_appended(2 * stage * kTileBytes + (end_stored_ - key) * kRowBytes);
        __syncthreads();
      }
      const int keys_at = 2 * stage * kTileBytes + key_warp * kWarpKeys * kRowBytes;
      warp.attend(a_, keys_at, keys_at + kTileBytes, key + key_warp * kWarpKeys, visible);
      __syncthreads();
      start_stage(stage, key + 2 * kTileKeys);
    }
    warp.write((key_warp * kRows + row_warp * 16) * Warp::kPartialPitch);
    __syncthreads();
    write_results();
    if (kDecodes && evicted_ > 0) move_rows_down();
  }

 private:
  __device__ __forceinline__ int head_of(int row) const { return cache_head_ % a_.kv_heads * group_ + row % group_; }

  __device__ __forceinline__ int64_t cache_index(int row) const {
    return (int64_t{cache_head_} * cache_.capacity + row) * a_.head_dim;
  }

  __device__ __forceinline__ Visible visible_to(int row) const {
    const int end = sequence_.held + row / group_ + 1;
    return {end - a_.window, min(end, end_key_)};
  }

  __device__ __forceinline__ void load_queries() const {
    const int column = threadIdx.x % kRowLanes * kVecSize;
#pragma unroll 1
    for (int i = threadIdx.x / kRowLanes; i < kRows; i += kThreads / kRowLanes) {
      const int row = first_row_ + i, token = row / group_;
      const Head head = query_head(a_, sequence_, batch_, token, head_of(row));
      const bool wanted = token < sequence_.fresh && column < a_.head_dim;
      const uint32_t sink = a_.sinks && wanted ? fetch_one(a_.sinks, kType, head_of(row)) : 0;
      keep(kQueriesAt + i * kRowBytes, column, prepare_vec<kType>(a_, head, column, kRowLanes, wanted));
      if (column == 0) shared<float>(kSinksAt + i * kRowBytes) = to_float(sink, kType);
    }
  }

  static __device__ __forceinline__ void keep(int row_at, int column, const Vec& vec) {
    const uint32_t (&words)[kVecSize] = vec.words;
    const int at = row_at + column * bytes_of(kType);
    shared<uint4>(at) = {words[0], words[1], words[2], words[3]};
    if constexpr (kType == NIBBLE_F32) shared<uint4>(at + 16) = {words[4], words[5], words[6], words[7]};
  }

  // One warp: its first lanes take the key, and the next the value.
  __device__ __forceinline__ void append() const {
    const int part = threadIdx.x % 32 / kRowLanes, column = threadIdx.x % kRowLanes * kVecSize;
    const bool wanted = part < 2 && column < a_.head_dim;
    const int row = sequence_.held - evicted_;
    const Head head = cached_head(a_, sequence_, batch_, 0, cache_head_ % a_.kv_heads, part == 1);
    const Vec vec = prepare_vec<kType>(a_, head, column, kRowLanes, wanted);
    if (wanted) put(part == 1 ? cache_.values : cache_.keys, kType, cache_index(row) + column, vec);
    if (part < 2) keep(kAppendedAt + part * kRowBytes, column, vec);
  }

  __device__ __forceinline__ void move_rows_down() const {
    const int64_t from = cache_index(first_key_), to = cache_index(first_key_ - evicted_);
#pragma unroll 1
    for (int at = threadIdx.x * kVecSize; at < (end_stored_ - first_key_) * a_.head_dim; at += kThreads * kVecSize) {
      const Vec key = fetch(cache_.keys, kType, from + at), value = fetch(cache_.values, kType, from + at);
      put(cache_.keys, kType, to + at, key);
      put(cache_.values, kType, to + at, value);
    }
  }

  // The stages do not wait for the new row, and have zeros in its place. Each lane moves what it kept in append().
  __device__ __forceinline__ void place_appended(int key_at) const {
    const int part = threadIdx.x % 32 / kRowLanes, first = threadIdx.x % kRowLanes * kVecSize * bytes_of(kType);
    if (part >= 2) return;
#pragma unroll
    for (int at = first; at < first + kVecSize * bytes_of(kType); at += 16) {
      shared<uint4>(key_at + part * kTileBytes + at) = shared<uint4>(kAppendedAt + part * kRowBytes + at);
    }
  }

  // Zeros stand for all that lies past the split or the head, which may be NaN or not exist.
  __device__ __forceinline__ void start_tile(const void* array, int first_key, int tile_at) const {
    constexpr int kChunk = 16 / bytes_of(kType), kChunks = kHeadDim / kChunk, kRowsAtOnce = kThreads / kChunks;
    const int row = threadIdx.x / kChunks, column = threadIdx.x % kChunks * kChunk;
    const int rows = column < a_.head_dim ? end_stored_ - first_key - row : 0;
    const int row_bytes = a_.head_dim * bytes_of(kType);
    const char* from = static_cast<const char*>(array) + (cache_index(first_key + row) + column) * bytes_of(kType);
    const int to = tile_at + row * kRowBytes + column * bytes_of(kType);
    if (reinterpret_cast<uintptr_t>(array) % 16 == 0) {
#pragma unroll
      for (int i = 0; i < kTileKeys; i += kRowsAtOnce) {
        start_copy(to + i * kRowBytes, i < rows ? from + i * row_bytes : array, i < rows);
      }
      return;
    }
#pragma unroll 1
    for (int i = 0; i < kTileKeys; i += kRowsAtOnce) {
      const Vec chunk = fetch(from + i * row_bytes, kType, 0, i < rows ? kChunk : 0);
      shared<uint4>(to + i * kRowBytes) = {chunk.words[0], chunk.words[1], chunk.words[2], chunk.words[3]};
    }
  }

  // Past the split's end the group of copies is empty, so none is in flight after the last tile.
  __device__ __forceinline__ void start_stage(int stage, int first_key) const {
    if (first_key < end_key_) {
      start_tile(cache_.keys, first_key, 2 * stage * kTileBytes);
      start_tile(cache_.values, first_key, (2 * stage + 1) * kTileBytes);
    }
    commit_copies();
  }

  __device__ __forceinline__ void start_both_stages() const {
#pragma unroll 1
    for (int stage = 0; stage < 2; ++stage) start_stage(stage, first_key_ + stage * kTileKeys);
  }

  __device__ __forceinline__ void write_results() const {
    const int column = threadIdx.x % kRowLanes * kVecSize;
#pragma unroll 1
    for (int i = threadIdx.x / kRowLanes; i < kRows; i += kThreads / kRowLanes) {
      const int row = first_row_ + i, token = row / group_;
      if (token >= a_.tokens || column >= a_.head_dim) return;
      Partial result;
      if (token < sequence_.fresh) {
        if (split_ == 0) result = sink_of(a_, shared<float>(kSinksAt + i * kRowBytes));
#pragma unroll
        for (int key_warp = 0; key_warp < kKeyWarps; ++key_warp) {
          const int row_at = (key_warp * kRows + i) * Warp::kPartialPitch, at = row_at + column * 4;
          result.merge({shared<uint4>(at), shared<uint4>(at + 16), shared<float2>(row_at + kHeadDim * 4)});
        }
      }
      const int64_t query = (int64_t{batch_} * a_.tokens + token) * a_.heads + head_of(row);
      if (a_.splits == 1) {
        write_output(a_, kType, query, column, result);
        continue;
      }
      float* const partial = partial_of(a_, query, split_);
      put(partial, NIBBLE_F32, column, narrow(result.sums, NIBBLE_F32));
      // The padding too: to read a sector that was written in part, the cache would fetch the rest from memory.
      const uint4 rest = {__float_as_uint(result.largest), __float_as_uint(result.weight), 0, 0};
      if (column == 0) store(reinterpret_cast<uint4*>(partial + a_.head_dim), rest);
    }
  }

  const NibbleAttention& a_;
  const Cache& cache_;
  const int group_;
  int split_, cache_head_, batch_, first_row_;
  bool starts_early_;
  Sequence sequence_;
  int first_key_, end_key_;
  int end_stored_;  // one less than `end_key_` in the block that appends
  int evicted_;     // the rows that leave a window cache to make room for the appended one
};

}  // namespace nibble::attending
