// One block's share of attention: a tile of the queries that read one key head, against one split of their context.
#pragma once

#include "attention_loader.cuh"
#include "attention_stages.cuh"
#include "attention_warp.cuh"

namespace nibble::attending {

template <class Form>
class BlockAttention {
  static constexpr int kType = Form::kType, kHeadDim = Form::kHeadDim, kRows = Form::kRows, kThreads = Form::kThreads;
  static constexpr int kTileKeys = Form::kTileKeys, kRowBytes = Form::kRowBytes;
  // That share out a head as it is loaded.
  static constexpr int kHeadLanes = std::min(kHeadDim / kPairSize, 16);
  using Loader = HeadLoader<kType, ceil_div(kHeadDim, kHeadLanes* kPairSize)>;

 public:
  // With `appends` there is one token, tiles have 16 rows, and a block that reads the token's row also makes it.
  // A window cache is then at least twice its window, so that rows which move do not land on any that are read.
  __device__ __forceinline__ BlockAttention(const NibbleAttention& a, const Cache& cache, const Tiles& tiles,
                                            bool appends)
      : a_(a), cache_(cache), group_(tiles.group), scope_(tiles.scope) {
    starts_early_ = Form::kDecodes && appends && a.past_is_older && a.is_aligned;
    split_ = tiles.splits.rest(blockIdx.x);
    const QueryTile tile = find_tile(a, tiles, tiles.splits.quotient(blockIdx.x));
    sequence_ = tile.sequence, first_row_ = tile.first_row;
    keys_.sequence = sequence_.index, keys_.kv_head = tile.kv_head;

    const Visible context = visible_to_tile(a, group_, sequence_, first_row_, kRows);
    const int split_keys = keys_per_split(a, context, kTileKeys);
    is_only_split_ = context.end - context.first <= split_keys;
    keys_.first = min(context.first + split_ * split_keys, context.end);
    keys_.end = min(keys_.first + split_keys, context.end);
    keys_.end_stored = appends && keys_.first <= sequence_.held ? min(sequence_.held, keys_.end) : keys_.end;
    evicted_ = appends ? sequence_.held + 1 - rows_held(a, sequence_.past + 1) : 0;
  }

  // The merge leaves out a split that is past the context.
  __device__ __forceinline__ bool is_idle() const {
    return sequence_.tokens == 0 || (split_ > 0 && keys_.first == keys_.end);
  }

  __device__ __forceinline__ void run(int stage_count) const {
    KeyStages<Form> stages(a_, cache_, keys_, stage_count);
    const bool appends = Form::kDecodes && first_row_ == 0 && keys_.end_stored < keys_.end;
    const int appended_page = appends ? Cache::page_at(a_, sequence_.index, cache_.entry_of(sequence_.held)) : -1;
    load_heads(stages);
    __syncthreads();

    const int warp_index = threadIdx.x / 32 / Form::kColumnWarps;
    const int row_warp = warp_index % Form::kRowWarps, key_warp = warp_index / Form::kRowWarps;
    const int row = first_row_ + row_warp * 16 + threadIdx.x % 32 / 4, own_key = key_warp * Form::kWarpKeys;
    const Visible visible[2] = {visible_to(row), visible_to(row + 8)};
    WarpAttention<Form> warp(row_warp * 16 * kRowBytes);
    for (int key = keys_.first, stage = 0; key < keys_.end; key += kTileKeys) {
      stages.await(stage, key);
      const int own_at = own_key * Form::kHeadBytes;
      warp.attend(a_, stages.keys_at(stage) + own_at, stages.values_at(stage) + own_at, key + own_key, visible,
                  stages.holes_from(key + own_key));
      __syncthreads();
      stages.start(stage, key + stages.count() * kTileKeys);
      if (++stage == stages.count()) stage = 0;
    }
    warp.write(Form::kStagesAt + (key_warp * kRows + row_warp * 16) * Form::kPartialPitch);
    __syncthreads();
    write_results();
    if (!Form::kDecodes || first_row_ > 0) return;
    if (cache_.has(appended_page)) write_appended(appended_page);
    if (evicted_ > 0) move_rows_down();
  }

 private:
  __device__ __forceinline__ int head_of(int row) const { return group_.head_of(row, keys_.kv_head); }

  __device__ __forceinline__ Visible visible_to(int row) const {
    const int end = sequence_.held + group_.token_of(row) + 1;
    return {end - a_.window, min(end, keys_.end)};
  }

  // Of those that the block loads: its queries, and after them any appended key and value. The padding's rows stay
  // unwritten, since no other depends on them.
  __device__ __forceinline__ int queries() const { return min(sequence_.fresh * group_.size - first_row_, kRows); }
  __device__ __forceinline__ int heads() const {
    return queries() + (Form::kDecodes && keys_.end_stored < keys_.end ? cache_.parts() : 0);
  }

  __device__ __forceinline__ Loader loader_of(int i) const {
    const int row = first_row_ + i;
    const Head head = Form::kDecodes && i >= queries() ? cached_head(a_, sequence_, 0, keys_.kv_head, i > queries())
                                                       : query_head(a_, sequence_, group_.token_of(row), head_of(row));
    return {a_, head, kHeadLanes, i < heads()};
  }

  // A decode step is a chain of dependent reads, of lines that the weights have pushed out of the cache. So all that
  // can comes before the wait for the previous launch, and the heads' lines are asked for while the table is on its
  // way.
  __device__ __forceinline__ void load_heads(KeyStages<Form>& stages) const {
    const int in_warp = threadIdx.x % 32 / kHeadLanes;
    int i = threadIdx.x / kHeadLanes;
    Loader loader = loader_of(i);
    if (Form::kDecodes) loader.prefetch_lines(a_), prefetch(a_.sinks, kType, head_of(first_row_ + i));
    if (Form::kDecodes && !starts_early_) stages.prefetch_all();
    if (!starts_early_) follow_previous();
    stages.start_all();
    if (starts_early_) follow_previous();
#pragma unroll 1
    while (i - in_warp < heads()) {
      loader.start(a_);
      const bool is_query = !Form::kDecodes || i<queries(), is_value = i> queries();
      const uint32_t sink = a_.sinks && i < queries() ? fetch_one(a_.sinks, kType, head_of(first_row_ + i)) : 0;
      const int row_at = (is_query ? i : kRows + is_value) * kRowBytes;
      loader.finish(a_, [&](int column, const Vec& vec) {
        if (i < heads() && column < kHeadDim) keep(row_at, column, vec);
      });
      if (i < queries() && threadIdx.x % kHeadLanes == 0)
        shared<float>(Form::kSinksAt + i * kRowBytes) = to_float(sink, kType);
      if (kThreads / kHeadLanes >= kRows + 2) break;  // One round takes them all.
      i += kThreads / kHeadLanes;
      if (i - in_warp < heads()) loader = loader_of(i);
    }
  }

  // The last threads do it, who have the fewest results to write.
  __device__ __forceinline__ void write_appended(int page) const {
    const int column = (kThreads - 1 - threadIdx.x) * kVecSize;
    if (column >= a_.head_dim) return;
    const int64_t index = cache_.index_of(page, keys_.kv_head, sequence_.held - evicted_) + column;
#pragma unroll 1
    for (int part = 0; part < cache_.parts(); ++part) {
      const int at = Form::kAppendedAt + part * kRowBytes + column * bytes_of(kType);
      const uint4 low = shared<uint4>(at), high = kType == NIBBLE_F32 ? shared<uint4>(at + 16) : uint4{};
      const Vec vec = {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
      put(part ? cache_.values : cache_.keys, kType, index, vec);
    }
  }

  static __device__ __forceinline__ void keep(int row_at, int column, const Vec& vec) {
    const uint32_t (&words)[kVecSize] = vec.words;
    const int at = row_at + column * bytes_of(kType);
    shared<uint4>(at) = {words[0], words[1], words[2], words[3]};
    if constexpr (kType == NIBBLE_F32) shared<uint4>(at + 16) = {words[4], words[5], words[6], words[7]};
  }

  __device__ __forceinline__ void move_rows_down() const {
    const int64_t from = cache_.index_of(sequence_.index, keys_.kv_head, keys_.first),
                  to = cache_.index_of(sequence_.index, keys_.kv_head, keys_.first - evicted_);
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
    const int vecs = min(sequence_.tokens * group_.size - first_row_, kRows) * kRowVecs;
#pragma unroll 1
    for (int vec = threadIdx.x; vec < vecs; vec += kThreads) {
      const int i = vec / kRowVecs, column = vec % kRowVecs * kVecSize;
      if (column >= a_.value_dim) continue;
      const int token = group_.token_of(first_row_ + i), head = head_of(first_row_ + i);
      const int all_tokens = sequence_.first + token;
      Partial result;
      Vec gates = {};
      if (token < sequence_.fresh) {
        if (is_only_split_) gates = fetch_gates<kType>(a_, gates_of(a_, all_tokens, head) + column);
        if (split_ == 0) result = sink_of(a_, shared<float>(Form::kSinksAt + i * kRowBytes));
#pragma unroll
        for (int key_warp = 0; key_warp < Form::kKeyWarps; ++key_warp) {
          const int row_at = Form::kStagesAt + (key_warp * kRows + i) * Form::kPartialPitch, at = row_at + column * 4;
          result.merge({shared<uint4>(at), shared<uint4>(at + 16), shared<float2>(row_at + kHeadDim * 4)});
        }
      }
      if (is_only_split_) {
        write_output<kType>(a_, output_of(a_, all_tokens, head) + column, result, gates);
        continue;
      }
      const int query = partial_query(a_, scope_, sequence_, token, head);
      uint4* const partial = reinterpret_cast<uint4*>(partial_of(a_, query, split_));
      const Vec sums = narrow(result.sums, NIBBLE_F32);
      store(partial + column / 4, uint4{sums.words[0], sums.words[1], sums.words[2], sums.words[3]});
      store(partial + column / 4 + 1, uint4{sums.words[4], sums.words[5], sums.words[6], sums.words[7]});
      if (column > 0) continue;
      store(partial + a_.head_dim / 4, uint4{__float_as_uint(result.largest), __float_as_uint(result.weight), 0, 0});
      // The padding too: to read a sector that was written in part, the cache would fetch the rest from memory.
      store(partial + a_.head_dim / 4 + 1, uint4{});
    }
  }

  const NibbleAttention& a_;
  const Cache& cache_;
  Split keys_;
  const Group& group_;
  const Scope scope_;
  int split_, first_row_;
  bool starts_early_, is_only_split_;
  Sequence sequence_;
  int evicted_;  // the rows that leave a window cache to make room for the appended one
};

}  // namespace nibble::attending
