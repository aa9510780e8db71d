// The rules of nibble_host.h.
#ifndef NIBBLE_MOCK_HOST_RULES_H_
#define NIBBLE_MOCK_HOST_RULES_H_

#include "nibble_host.h"
#include "rules.h"

namespace mock {

inline void check(const NibbleRoutes& routes) {
  REQUIRE(routes.tokens >= 1 && routes.top_k >= 1 && int64_t{routes.tokens} * routes.top_k <= kMaxRows);
  REQUIRE(routes.host_places >= 0);
}

inline void check(const NibbleHandOver& hand_over) {
  check(hand_over.routes);
  REQUIRE(hand_over.row_bytes >= 2 && hand_over.row_bytes % 2 == 0);
}

inline void check(const NibbleCollect& collect) {
  check(collect.routes);
  REQUIRE(collect.width > 0 && collect.width <= collect.stride && collect.width % 8 == 0 && collect.stride % 8 == 0);
}

inline void check(const NibbleSelect& select) {
  REQUIRE(select.tile_slots >= 1 && select.selected != select.tiles);
  REQUIRE(select.first_place >= 0 && select.place_count >= 0);
}

inline void check(const NibbleArrange& arrange) {
  REQUIRE(arrange.strips >= 1 && arrange.depth >= 64 && arrange.depth % 64 == 0);
  REQUIRE(arrange.bits == 4 || (!arrange.is_fp4 && (arrange.bits == 8 || arrange.bits == 16)));
  REQUIRE(arrange.type == NIBBLE_F16 || arrange.type == NIBBLE_BF16);
  const auto from = reinterpret_cast<uintptr_t>(arrange.from), to = reinterpret_cast<uintptr_t>(arrange.to);
  const size_t bytes = size_t{2} * arrange.strips * arrange.depth * arrange.bits;
  REQUIRE(from + bytes <= to || to + bytes <= from);
}

// What a launch writes that a GEMM with `tiles_ready` would read early.
template <class Arguments>
const void* fresh_after(const Arguments&) {
  return nullptr;
}
inline const void* fresh_after(const NibbleSelect& select) { return select.selected; }
inline const void* fresh_after(const NibbleArrange& arrange) { return arrange.to; }

}  // namespace mock

#endif  // NIBBLE_MOCK_HOST_RULES_H_
