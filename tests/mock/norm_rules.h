// The rules of nibble_norm.h.
#pragma once

#include "nibble_norm.h"
#include "rules.h"

namespace mock {

inline void check(const NibbleNorm& norm) {
  REQUIRE(is_type(norm.type) && norm.rows >= 1 && norm.width >= 1);
  REQUIRE(!norm.skip || norm.skip_rows >= 1);
  REQUIRE(norm.output != norm.input && norm.output != norm.skip && norm.output != norm.sum);
  REQUIRE(!norm.sum || (norm.sum != norm.input && norm.sum != norm.skip));
  REQUIRE((norm.router != nullptr) == (norm.experts > 0) && (norm.logits != nullptr) == (norm.experts > 0));
  REQUIRE(!norm.logits || (norm.logits != norm.input && norm.logits != norm.skip && norm.logits != norm.output));
}

inline void check(const NibbleGroupRouter& router) {
  REQUIRE(is_type(router.type) && router.rows >= 1 && router.output != router.logits);
  REQUIRE(router.experts <= 4096 && router.groups >= 1 && router.experts % router.groups == 0);
  const int size = router.experts / router.groups;
  REQUIRE(router.group_top_k >= 1 && router.group_top_k <= size && router.top_groups <= router.groups);
  REQUIRE(router.top_k >= 1 && router.top_k <= router.top_groups * size);
}

}  // namespace mock
