// The kernels use the split barrier only to keep sub-groups near each other in the cache. It orders no memory, so the
// emulator lets them drift apart.
#pragma once

enum SPIRVScope { ScopeWorkgroup = 2 };

namespace cute {

inline void barrier_arrive(SPIRVScope) {}
inline void barrier_wait(SPIRVScope) {}

}  // namespace cute
