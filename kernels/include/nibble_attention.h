// Causal grouped-query attention with its cache. The rules of nibble_decoder.h hold, but for the caches, below.
#ifndef NIBBLE_ATTENTION_H_
#define NIBBLE_ATTENTION_H_

#include "nibble_kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

#define NIBBLE_MAX_HEAD_DIM 576
// No length or capacity is larger, and neither is tokens * heads.
#define NIBBLE_MAX_POSITIONS (1 << 29)
// A partial result has this many floats more than a head.
#define NIBBLE_PARTIAL_EXTRA 8
#define NIBBLE_MAX_SPLITS 64
// Tiles of 64 rows take heads up to this many bytes.
#define NIBBLE_TALL_TILE_BYTES 512
// Asks for the sm_90a kernel, whose tiles have about this many rows. It takes one split of a 16-bit type, a positive
// scale and no soft cap, with `is_aligned`.
#define NIBBLE_HOPPER_TILE 128
#define NIBBLE_MIN_PAGE_SIZE 16
#define NIBBLE_LISTED_TILE_BYTES 32

// Makes a launch paged, if `table` is not null. Its `tokens` are then those of all sequences, one after another, so the
// inputs, the output and the scratch have no batch axis. Sequence b has those from cumulative[b] up to
// cumulative[b + 1], which may be none, at positions from past_lengths[b] on. Tokens of no sequence are padding.
//
// Each cache is a pool of `count` pages, which is both the past and the present. Position p of sequence b is row
// p % size of page table[b][p / size]. An entry outside the pool is unmapped: no query sees its rows, and nothing is
// written there. A query that sees no row gives zero. All new rows are written before any is read. Both capacities are
// size * table_width, `window_cache` is 0, and `last_positions` is null.
//
// Any bits in these arrays are safe. A sequence is padding if its range is not within the tokens, its past length is
// negative, or it ends past `max_length`. If `cumulative` falls anywhere, the output and the new rows are unspecified.
// The arrays are older than the previous launch.
typedef struct NibblePages {
  const int32_t* cumulative;    // [batch + 1]
  const int32_t* past_lengths;  // [batch]
  const int32_t* table;         // [batch][table_width]
  const int32_t* slots;         // [tokens], or null: page * size + row, for each new row; outside the pool for no write
  int32_t count;                // at least 1; count * size * kv_heads is under 2^31
  int32_t size;                 // a power of two, from NIBBLE_MIN_PAGE_SIZE
  int32_t table_width;          // at least 1
  int32_t heads_first;          // whether a page is [kv_heads][size][head_dim], rather than [size][kv_heads][head_dim]
  // A promise, only where tokens == batch: token b is the only one of sequence b, or that sequence has none and the
  // token is padding; and no sequence sees a row that another writes. A GPU takes it only without `slots`.
  int32_t packed_decode;
} NibblePages;

// A sequence of length T = last_positions[b] + 1 brings Q = min(tokens, T) new tokens, at positions from T - Q on. Its
// other tokens are padding: they are not read, and their output is zero. Each head of a query or a new key is
// normalized, then rotated, then rounded; a value is not rotated. A query sees its own position and the `window` - 1
// before it.
//
// Row i of a cache holds position i. With `window_cache` it holds position T - L + i, for i below
// L = T - G * ceil(max(T - capacity, 0) / G), where G = capacity - window + 1. Rows that no query sees may hold
// anything. A past and its present are the same buffer, with one capacity, or do not overlap.
//
// If the two presents are one buffer, so are the two pasts. Then only keys are written, and they serve as values too.
//
// The launches depend on this structure alone, so a recording of them serves any lengths. On a CPU the caller makes
// sure that those fit the caches and the rotary tables. A GPU takes the nearest length from 1 to `max_length`.
typedef struct NibbleAttention {
  const void* query;              // [batch][tokens] rows, `query_stride` apart, of [heads][head_dim]
  const void* key;                // likewise, `key_stride` apart, of [kv_heads][head_dim]
  const void* value;              // likewise, `value_stride` apart
  const void* past_key;           // [batch][kv_heads][past_capacity][head_dim]; may be null if that is empty
  const void* past_value;         // the same
  void* present_key;              // [batch][kv_heads][capacity][head_dim]
  void* present_value;            // the same
  const int32_t* last_positions;  // [batch]; older than the previous launch
  const void* cosines;            // [position][rotary_size / 2]; null if that size is 0
  const void* sines;              // the same
  const void* query_gain;         // [head_dim], or null for no normalization
  const void* key_gain;           // the same
  const void* value_gain;         // the same
  const void* sinks;              // [heads], or null: one more score in each softmax, which has no value
  const void* gate;               // as the query, `gate_stride` apart, or null: its sigmoid multiplies the output
  void* output;                   // [batch][tokens][heads][value_dim]
  NibblePages pages;
  // Scratch, aligned to 16 bytes. With `window_cache`: [2][batch][kv_heads][capacity + tokens][head_dim]. If paged,
  // without `packed_decode`: ceil(tokens * heads / kv_heads / 16) + batch times NIBBLE_LISTED_TILE_BYTES.
  void* staged;
  // Scratch too, of under 2^31 elements. With several splits: [batch][tokens][heads][splits][head_dim +
  // NIBBLE_PARTIAL_EXTRA]. With several `single_splits`, at least that for one token of each sequence.
  float* partials;
  int64_t query_stride;
  int64_t key_stride;
  int64_t value_stride;
  int64_t gate_stride;
  int32_t type;  // of every array of floats but `partials`
  int32_t batch;
  int32_t tokens;
  int32_t heads;  // a multiple of kv_heads
  int32_t kv_heads;
  int32_t head_dim;   // a multiple of 8
  int32_t value_dim;  // `head_dim`; or if paged and without a gate, a smaller multiple of 8: a value's leading elements
  int32_t past_capacity;
  int32_t capacity;
  int32_t max_length;
  int32_t window;         // NIBBLE_MAX_POSITIONS for none
  int32_t window_cache;   // then both capacities are equal, and at least the window
  int32_t rotary_size;    // the elements of a head that rotate; a multiple of 16
  int32_t rotary_offset;  // the first of them; a multiple of 8, and 0 unless paged
  int32_t interleaved;    // whether neighbours rotate together, rather than the two halves
  int32_t smooth;         // whether the sinks, where null, are 0
  int32_t tile_rows;      // 16 or 64: the queries of one key head that a block takes; or NIBBLE_HOPPER_TILE
  int32_t splits;         // the most blocks that share those queries' context
  int32_t split_keys;     // they cut it evenly, into a piece for each this many keys; a positive multiple of 32
  int32_t past_is_older;  // than the previous launch
  int32_t is_aligned;     // whether every head and every row of a table starts at a multiple of 16 bytes
  float scale;
  float softcap;  // a score s becomes softcap * tanh(s / softcap); or 0
  float query_epsilon;
  float key_epsilon;
  float value_epsilon;
  int32_t rounds_products;  // whether f32 operands may be rounded to 12 bits. A GPU always rounds them
  // If paged, sequences of one token have a launch of their own in tiles of 16 rows, with these as its `splits` and
  // `split_keys`. Without `packed_decode` they may be 0, for no such launch.
  int32_t single_splits;
  int32_t single_split_keys;
} NibbleAttention;

NIBBLE_EXPORT NibbleStatus nibble_attention(NibbleQueue queue, const NibbleAttention* attention);

#ifdef __cplusplus
}
#endif

#endif  // NIBBLE_ATTENTION_H_
