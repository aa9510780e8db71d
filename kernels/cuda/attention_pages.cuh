// Where a position's key and value lie in the cache.
#pragma once

#include "decoder.cuh"
#include "vec.cuh"

namespace nibble::attending {

// Keys and values, each a pool of pages. Without a table, page b has all the rows of sequence b.
struct Cache {
  // [batch][kv_heads][rows][head_dim]
  Cache(const NibbleAttention& a, const void* keys, const void* values, int rows)
      : keys(const_cast<void*>(keys)),
        values(const_cast<void*>(values)),
        pools(keys == values ? 1 : 2),
        head_dim(a.head_dim),
        head_stride(rows),
        page_stride(a.kv_heads * head_stride),
        pages(a.batch),
        rows(rows) {}

  static Cache paged(const NibbleAttention& a) {
    Cache cache(a, a.present_key, a.present_value, a.pages.size);
    cache.pages = a.pages.count;
    while (1 << cache.shift > cache.rows) --cache.shift;
    if (!a.pages.heads_first) cache.head_stride = 1, cache.row_stride = a.kv_heads;
    return cache;
  }

  __host__ __device__ bool has_keys_only() const { return pools == 1; }
  __host__ __device__ int parts() const { return pools; }

  // The page of an entry of a sequence's table. It may be any number.
  static __device__ __forceinline__ int page_at(const NibbleAttention& a, int sequence, int entry) {
    return a.pages.table ? load_early(a.pages.table + int64_t{sequence} * a.pages.table_width + entry) : sequence;
  }
  __device__ bool has(int page) const { return static_cast<unsigned>(page) < static_cast<unsigned>(pages); }
  __device__ int entry_of(int key) const { return key >> shift; }
  __device__ int row_of(int key) const { return key & ((1 << shift) - 1); }

  // Of a head's row, among all of the pool. In 64 bits it would take three times the instructions.
  __device__ uint32_t number_of(int page, int kv_head, int key) const {
    return page * page_stride + kv_head * head_stride + row_of(key) * row_stride;
  }

  // That row's first element.
  __device__ int64_t index_of(int page, int kv_head, int key) const {
    return uint64_t{number_of(page, kv_head, key)} * head_dim;
  }

  void* keys;
  void* values;
  int pools;
  uint32_t head_dim;
  uint32_t row_stride = 1, head_stride, page_stride;  // in rows of one head
  int pages;
  int rows;  // of a page, for each head
  int shift = 30;
};

// The rows of the cache that some queries see.
struct Visible {
  int first;
  int end;
};

// Which of some keys' pages are unmapped: a bit for each, from that of the first key on.
struct Holes {
  uint32_t bits;
  int shift;

  __device__ bool hides(int first_key, int key) const { return bits >> ((key >> shift) - (first_key >> shift)) & 1; }
};

// A warp's way through a sequence's table, a tile of keys at a time. Each lane holds one entry, and they are replaced
// a tile before they are needed, so only the first tile waits for the table. A whole warp must make every call.
class PageWalk {
 public:
  __device__ __forceinline__ PageWalk(const NibbleAttention& a, const Cache& cache, int sequence, const Visible& keys)
      : a_(a), cache_(cache), sequence_(sequence), end_(keys.end) {
    read_from(keys.first);
  }

  // For a key of the current tile.
  __device__ __forceinline__ int page_of(int key) const {
    const int lane = cache_.entry_of(key) - first_entry_;
    return __float_as_uint(__shfl_sync(kAllLanes, __uint_as_float(page_), lane));
  }

  // Ends the current tile. The next has these keys.
  __device__ __forceinline__ void advance(int first_key, int count) {
    has_met_holes_ |= __ballot_sync(kAllLanes, !cache_.has(page_)) != 0;
    if (cache_.entry_of(first_key + count - 1) - first_entry_ >= 32) read_from(first_key);
  }

  // For a tile that has ended.
  __device__ __forceinline__ Holes holes_from(int key) const {
    return {has_met_holes_ ? __ballot_sync(kAllLanes, !cache_.has(read_own(key))) : 0, cache_.shift};
  }

 private:
  __device__ __forceinline__ int read_own(int key) const {
    const int entry = cache_.entry_of(key) + threadIdx.x % 32;
    return key < end_ && entry <= cache_.entry_of(end_ - 1) ? Cache::page_at(a_, sequence_, entry) : 0;
  }

  __device__ __forceinline__ void read_from(int key) { first_entry_ = cache_.entry_of(key), page_ = read_own(key); }

  const NibbleAttention& a_;
  const Cache& cache_;
  const int sequence_, end_;
  int first_entry_, page_;
  bool has_met_holes_ = false;
};

}  // namespace nibble::attending
