// Which GPUs a build's code runs on. Plain C++, so that it is tested without a GPU.
#pragma once

#include <cstdlib>
#include <cstring>

namespace nibble {

// From worst to best.
enum class Fit { kNone, kPtx, kMachineCode };

// `built` is a list such as "sm_80+sm_90a+compute_80", and `capability` is 86 for 8.6.
inline Fit best_fit(const char* built, int capability) {
  Fit best = Fit::kNone;
  for (const char* at = std::strchr(built, '_'); at; at = std::strchr(at + 1, '_')) {
    const Fit kind = at[-1] == 'm' ? Fit::kMachineCode : Fit::kPtx;
    char* suffix = nullptr;
    const int version = static_cast<int>(std::strtol(at + 1, &suffix, 10));
    // Only plain PTX crosses to a later generation, and code with the suffix `a` is for one GPU alone.
    const bool crosses = kind == Fit::kPtx && *suffix != 'f';
    const bool runs =
        *suffix == 'a' ? capability == version : capability >= version && (crosses || capability / 10 == version / 10);
    if (runs && kind > best) best = kind;
  }
  return best;
}

// A driver runs the machine code of any toolkit of its major version, but compiles no PTX that is newer than itself.
// Versions are 13020 for 13.2.
inline bool driver_compiles_ptx(int driver_version, int toolkit_version) {
  return driver_version / 10 >= toolkit_version / 10;
}

}  // namespace nibble
