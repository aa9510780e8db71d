// The rules of nibble_attention.h.
#pragma once

#include "nibble_attention.h"
#include "rules.h"

namespace mock {

inline void check(const NibbleAttention& a) {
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
