// The rules of nibble_attention.h.
#pragma once

#include "nibble_attention.h"
#include "rules.h"

namespace mock {

inline void check_pages(const NibbleAttention& a) {
  const NibblePages& pages = a.pages;
  REQUIRE(pages.cumulative && pages.past_lengths && !a.last_positions && !a.window_cache);
  REQUIRE(pages.size >= NIBBLE_MIN_PAGE_SIZE && (pages.size & (pages.size - 1)) == 0);
  REQUIRE(pages.count >= 1 && int64_t{pages.count} * pages.size * a.kv_heads <= INT32_MAX);
  REQUIRE(a.capacity == int64_t{pages.size} * pages.table_width && a.past_capacity == a.capacity);
  REQUIRE(a.past_key == a.present_key && a.past_value == a.present_value);
  REQUIRE(a.value_dim >= 8 && a.value_dim <= a.head_dim && a.value_dim % 8 == 0);
  REQUIRE(a.value_dim == a.head_dim || !a.gate);
  REQUIRE(a.rotary_offset >= 0 && a.rotary_offset % 8 == 0 && a.rotary_offset + a.rotary_size <= a.head_dim);
  REQUIRE(!pages.packed_decode || (a.tokens == a.batch && !pages.slots && a.single_splits >= 1));
  REQUIRE(a.single_splits >= 0 && a.single_splits <= NIBBLE_MAX_SPLITS);
  REQUIRE(a.single_splits == 0 || (a.single_split_keys >= 32 && a.single_split_keys % 32 == 0));
}

inline void check(const NibbleAttention& a) {
  if (a.pages.table) {
    check_pages(a);
  } else {
    REQUIRE(a.value_dim == a.head_dim && a.rotary_offset == 0);
  }
  REQUIRE(is_type(a.type) && a.batch >= 1 && a.tokens >= 1 && int64_t{a.tokens} * a.heads <= NIBBLE_MAX_POSITIONS);
  REQUIRE(a.kv_heads >= 1 && a.heads >= a.kv_heads && a.heads % a.kv_heads == 0);
  REQUIRE(a.head_dim >= 8 && a.head_dim <= NIBBLE_MAX_HEAD_DIM && a.head_dim % 8 == 0);
  REQUIRE(a.rotary_size >= 0 && a.rotary_size <= a.head_dim && a.rotary_size % 16 == 0);
  REQUIRE(a.capacity >= 1 && a.capacity <= NIBBLE_MAX_POSITIONS && a.past_capacity <= a.capacity);
  REQUIRE(a.past_capacity == a.capacity || (a.past_key != a.present_key && a.past_value != a.present_value));
  if (a.present_key == a.present_value) {
    REQUIRE(a.past_key == a.past_value);
  } else {
    REQUIRE(a.present_key != a.past_value && a.present_value != a.past_key);
  }
  REQUIRE(a.window >= 1 && a.window <= NIBBLE_MAX_POSITIONS);
  REQUIRE(!a.window_cache || (a.past_capacity == a.capacity && a.capacity >= a.window));
  REQUIRE(a.max_length >= 1 && (a.window_cache || a.max_length <= a.capacity));
  if (a.tile_rows != NIBBLE_HOPPER_TILE) {
    const bool has_tall_tile = a.head_dim * (a.type == NIBBLE_F32 ? 4 : 2) <= NIBBLE_TALL_TILE_BYTES;
    REQUIRE(a.tile_rows == 16 || (a.tile_rows == 64 && has_tall_tile));
    REQUIRE(a.splits >= 1 && a.splits <= NIBBLE_MAX_SPLITS && a.split_keys >= 32 && a.split_keys % 32 == 0);
    return;
  }
  REQUIRE(a.splits == 1 && a.type != NIBBLE_F32 && a.scale > 0 && a.softcap == 0 && a.is_aligned);
}

}  // namespace mock
