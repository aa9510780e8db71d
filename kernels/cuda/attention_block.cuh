// One block's share of attention: a tile of the queries that read one key head, against one split of their context.
//
// A tile's rows count through [token][head of the group].
#pragma once

#include "attention_stages.cuh"
#include "attention_warp.cuh"

namespace nibble::attending {

template <class Form>
class BlockAttention {
  static constexpr int kType = Form::kType, kHeadDim = Form::kHeadDim, kRows = Form::kRows, kThreads = Form::kThreads;
  static constexpr int kTileKeys = Form::kTileKeys, kRowBytes = Form::kRowBytes;

 public:
  // With `appends` there is one token, tiles have 16 rows, and a block that reads the token's row also makes it.
  // A window cache is then at least twice its window, so that rows which move do not land on any that are read.
  __device__ __forceinline__ BlockAttention(const NibbleAttention& a, const Cache& cache, bool appends)
      : a_(a), cache_(cache), group_(a.heads / a.kv_heads) {
    const bool is_aligned =
        (reinterpret_cast<uintptr_t>(cache.keys) | reinterpret_cast<uintptr_t>(cache.values)) % 16 == 0;
    starts_early_ = Form::kDecodes && appends && a.past_is_older && is_aligned;
    const int cache_heads = a.batch * a.kv_heads, cache_head = blockIdx.x / a.splits % cache_heads;
    split_ = blockIdx.x % a.splits;
    batch_ = cache_head / a.kv_heads, kv_head_ = cache_head % a.kv_heads;
    // Later tiles have more keys, so they start first.
    first_row_ = (Form::count_tiles(a) - 1 - blockIdx.x / a.splits / cache_heads) * kRows;
    sequence_ = find_sequence(a, batch_);

    const Visible context = visible_to_tile(a, sequence_, first_row_, kRows);
    const int split_keys = keys_per_split(a, context, kTileKeys);
    keys_.head = int64_t{cache_head} * cache.capacity * a.head_dim;
    keys_.first = min(context.first + split_ * split_keys, context.end);
    keys_.end = min(keys_.first + split_keys, context.end);
    keys_.end_stored = appends && keys_.first <= sequence_.held ? min(sequence_.held, keys_.end) : keys_.end;
    evicted_ = appends ? sequence_.held + 1 - rows_held(a, sequence_.past + 1) : 0;
  }

  // The merge leaves out such a split.
  __device__ __forceinline__ bool is_past_context() const { return split_ > 0 && keys_.first == keys_.end; }

  // A decode step is a chain of dependent reads, of lines that the weights have pushed out of the cache.
  __device__ __forceinline__ void prefetch_inputs() const {
    if (starts_early_) {
      stages().start_all();
    } else {
      stages().prefetch_all();
    }
    const int column = threadIdx.x * kVecSize, angles = a_.rotary_size / 2;
    if (threadIdx.x < kRows) prefetch(a_.sinks, kType, head_of(first_row_ + threadIdx.x));
    if (column >= a_.head_dim) return;
    prefetch(a_.query_gain, kType, column);
    prefetch(a_.key_gain, kType, column);
    prefetch(a_.value_gain, kType, column);
    if (column >= angles) return;
    prefetch(a_.cosines, kType, int64_t{sequence_.past} * angles + column);
    prefetch(a_.sines, kType, int64_t{sequence_.past} * angles + column);
  }

  __device__ __forceinline__ void run() const {
    if (!starts_early_) stages().start_all();
    load_heads();
    __syncthreads();

    const int warp_index = threadIdx.x / 32 / Form::kColumnWarps;
    const int row_warp = warp_index % Form::kRowWarps, key_warp = warp_index / Form::kRowWarps;
    const int row = first_row_ + row_warp * 16 + threadIdx.x % 32 / 4, own_key = key_warp * Form::kWarpKeys;
    const Visible visible[2] = {visible_to(row), visible_to(row + 8)};
    WarpAttention<Form> warp(Form::kQueriesAt + row_warp * 16 * kRowBytes);
    for (int key = keys_.first, stage = 0; key < keys_.end; key += kTileKeys) {
      stages().await(stage, key);
      const int own_at = own_key * kRowBytes;
      warp.attend(a_, stages().keys_at(stage) + own_at, stages().values_at(stage) + own_at, key + own_key, visible);
      __syncthreads();
      stages().start(stage, key + stages().count() * kTileKeys);
      if (++stage == stages().count()) stage = 0;
    }
    warp.write((key_warp * kRows + row_warp * 16) * Form::kPartialPitch);
    __syncthreads();
    write_results();
    if (Form::kDecodes && evicted_ > 0 && first_row_ == 0) move_rows_down();
  }

 private:
  __device__ __forceinline__ KeyStages<Form> stages() const { return {a_, cache_, keys_}; }
  __device__ __forceinline__ int head_of(int row) const { return kv_head_ * group_ + row % group_; }

  __device__ __forceinline__ Visible visible_to(int row) const {
    const int end = sequence_.held + row / group_ + 1;
    return {end - a_.window, min(end, keys_.end)};
  }

  // The queries, and after them any appended key and value. The padding's rows stay unwritten: no other depends on
  // them.
  __device__ __forceinline__ void load_heads() const {
    constexpr int kLanes = kHeadDim <= 64    ? 8
                           : kHeadDim <= 256 ? 16
                                             : 32,
                  kVecs = ceil_div(kHeadDim, kLanes * kVecSize);
    const int queries = min(sequence_.fresh * group_ - first_row_, kRows);
    const int heads = queries + (Form::kDecodes && keys_.end_stored < keys_.end ? stages().parts() : 0);
#pragma unroll 1
    for (int first = threadIdx.x / 32 * (32 / kLanes); first < heads; first += kThreads / kLanes) {
      const int i = first + threadIdx.x % 32 / kLanes, row = first_row_ + i;
      const bool is_appended = Form::kDecodes && i >= queries, is_value = i > queries;
      const Head head = is_appended ? cached_head(a_, sequence_, batch_, 0, kv_head_, is_value)
                                    : query_head(a_, sequence_, batch_, row / group_, head_of(row));
      const uint32_t sink = a_.sinks && i < queries ? fetch_one(a_.sinks, kType, head_of(row)) : 0;
      prepare_head<kType, kVecs>(a_, head, kLanes, i < heads, [&](int column, const Vec& vec) {
        if (i >= heads || column >= kHeadDim) return;
        keep(Form::kQueriesAt + (is_appended ? kRows + is_value : i) * kRowBytes, column, vec);
        if (!is_appended || first_row_ > 0 || column >= a_.head_dim) return;
        put(is_value ? cache_.values : cache_.keys, kType, stages().index_of(sequence_.held - evicted_) + column, vec);
      });
      if (i < queries && threadIdx.x % kLanes == 0)
        shared<float>(Form::kSinksAt + i * kRowBytes) = to_float(sink, kType);
    }
  }

  static __device__ __forceinline__ void keep(int row_at, int column, const Vec& vec) {
    const uint32_t (&words)[kVecSize] = vec.words;
    const int at = row_at + column * bytes_of(kType);
    shared<uint4>(at) = {words[0], words[1], words[2], words[3]};
    if constexpr (kType == NIBBLE_F32) shared<uint4>(at + 16) = {words[4], words[5], words[6], words[7]};
  }

  __device__ __forceinline__ void move_rows_down() const {
    const int64_t from = stages().index_of(keys_.first), to = stages().index_of(keys_.first - evicted_);
    const int elements = (keys_.end_stored - keys_.first) * a_.head_dim;
#pragma unroll 1
    for (int at = threadIdx.x * kVecSize; at < elements; at += kThreads * kVecSize) {
      const Vec key = fetch(cache_.keys, kType, from + at), value = fetch(cache_.values, kType, from + at);
      put(cache_.keys, kType, to + at, key);
      put(cache_.values, kType, to + at, value);
    }
  }

  __device__ __forceinline__ void write_results() const {
    constexpr int kRowVecs = kHeadDim / kVecSize;
    const int vecs = min(a_.tokens * group_ - first_row_, kRows) * kRowVecs;
#pragma unroll 1
    for (int vec = threadIdx.x; vec < vecs; vec += kThreads) {
      const int i = vec / kRowVecs, column = vec % kRowVecs * kVecSize;
      if (column >= a_.head_dim) continue;
      const int token = (first_row_ + i) / group_, head = head_of(first_row_ + i);
      const int64_t all_tokens = int64_t{batch_} * a_.tokens + token, query = all_tokens * a_.heads + head;
      Partial result;
      Vec gates = {};
      if (token < sequence_.fresh) {
        if (a_.gate && a_.splits == 1) gates = fetch(a_.gate, kType, gates_of(a_, all_tokens, head) + column);
        if (split_ == 0) result = sink_of(a_, shared<float>(Form::kSinksAt + i * kRowBytes));
#pragma unroll
        for (int key_warp = 0; key_warp < Form::kKeyWarps; ++key_warp) {
          const int row_at = (key_warp * kRows + i) * Form::kPartialPitch, at = row_at + column * 4;
          result.merge({shared<uint4>(at), shared<uint4>(at + 16), shared<float2>(row_at + kHeadDim * 4)});
        }
      }
      if (a_.splits == 1) {
        write_output(a_, kType, query, column, result, gates);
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
  Split keys_;
  const int group_;
  int split_, batch_, kv_head_, first_row_;
  bool starts_early_;
  Sequence sequence_;
  int evicted_;  // the rows that leave a window cache to make room for the appended one
};

}  // namespace nibble::attending
