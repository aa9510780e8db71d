// The rules of nibble_norm.h.
#pragma once

#include "nibble_norm.h"
#include "rules.h"

namespace mock {

inline void check(const NibbleNorm& norm) {
  REQUIRE(is_type(norm.type) && norm.rows >= 1 && norm.width >= 1);
  REQUIRE(norm.terms[0].values && norm.outputs[0] && norm.outputs[0] != norm.sum);
  REQUIRE((norm.terms[2].values != nullptr) == (norm.inner.gain != nullptr) && !norm.terms[2].scaling.gain);
  for (const NibbleTerm& term : norm.terms) {
    if (!term.values) continue;
    REQUIRE(term.rows >= 1 && term.stride >= norm.width && term.values != norm.sum);
    for (const void* output : norm.outputs) REQUIRE(output != term.values);
    for (const void* projection : norm.projections) REQUIRE(projection != term.values);
  }
  for (int i = 0; i < NIBBLE_NORM_OUTPUTS; ++i) REQUIRE(!norm.gains[i] == !norm.outputs[i]);
  for (int i = 0; i < NIBBLE_NORM_PROJECTIONS; ++i) REQUIRE(!norm.projections[i] == !norm.channels[i]);
  REQUIRE(!norm.weights == !norm.channels[0] && !norm.weights == !norm.biases && is_type(norm.weight_type));
  REQUIRE(!norm.projects_apart || (norm.weights && norm.width % 8 == 0 && norm.rows <= INT32_MAX));
}

inline void check(const NibbleGroupRouter& router) {
  REQUIRE(is_type(router.type) && router.rows >= 1 && router.output != router.logits);
  REQUIRE(router.experts <= 4096 && router.groups >= 1 && router.experts % router.groups == 0);
  const int size = router.experts / router.groups;
  REQUIRE(router.group_top_k >= 1 && router.group_top_k <= size && router.top_groups <= router.groups);
  REQUIRE(router.top_k >= 1 && router.top_k <= router.top_groups * size);
}

}  // namespace mock
