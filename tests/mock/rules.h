// How the mock reports a call that breaks the header's rules.
#ifndef NIBBLE_MOCK_RULES_H_
#define NIBBLE_MOCK_RULES_H_

#include <cstdio>
#include <string>

#include "nibble_kernels.h"

namespace mock {

struct Failure {
  NibbleStatus status;
  std::string text;
};

// Printed as well, in case the status is dropped on its way up.
[[noreturn]] inline void broken(const std::string& rule) {
  std::fprintf(stderr, "mock GPU: broken rule: %s\n", rule.c_str());
  throw Failure{NIBBLE_FAILED, "broken rule: " + rule};
}

#define REQUIRE(condition) ((condition) ? void() : ::mock::broken(std::string(__func__) + ": " #condition))

constexpr int kMaxRows = 1 << 20;

constexpr int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }
constexpr int round_up(int value, int multiple) { return ceil_div(value, multiple) * multiple; }

inline bool is_type(int type) { return type == NIBBLE_F32 || type == NIBBLE_F16 || type == NIBBLE_BF16; }

}  // namespace mock

#endif  // NIBBLE_MOCK_RULES_H_
