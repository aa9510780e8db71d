// Stands in for hardware/platform.hpp on the OpenCL CPU device, and checks each 2D block access as it is made.
#pragma once

#include <stdexcept>
#include <string>

#include "surface.hpp"

// The CPU device takes many times longer to compile unrolled kernels than to run the tests on them.
#define NIBBLE_UNROLL _Pragma("nounroll")
// The same goes for atoms that are inlined.
#define NIBBLE_ATOM __attribute__((noinline))

namespace nibble {

// From SPV_INTEL_2d_block_io and SYCL-TLA's documents, whichever is stricter. Rule i is bit i of `broken_rules`.
constexpr const char* kRules[] = {
    "the base address must be a multiple of 64 bytes",
    "the width must be from 64 to 2^24 bytes",
    "the width must be a multiple of 4 bytes",
    "the height must be from 1 to 2^24 rows",
    "the pitch must be from the width to 2^24 bytes",
    "the pitch must be a multiple of 16 bytes",
    "the x offset must be a multiple of 4 bytes",
    "all 16 lanes must take part, with the same arguments",
    "the payload must have been made for the atom's block shape",
};

inline sycl::ext::oneapi::experimental::device_global<uint32_t> broken_rules;

class Payload {
 public:
  Payload(const Surface& surface, int width, int height, int blocks)
      : surface_(surface), shape_(shape(width, height, blocks)) {}

  const int* at(int x, int y) {
    x_ = x, y_ = y;
    return reinterpret_cast<const int*>(this);
  }

  // The rest is for the emulated atoms.
  static const Payload& of(const int* words) { return *reinterpret_cast<const Payload*>(words); }

  // Records the rules that an access by `Atom` breaks.
  template <class Atom>
  bool is_legal() const {
    constexpr int kLimit = 1 << 24;
    const auto [base, width, height, pitch] = surface_;
    const auto address = reinterpret_cast<uint64_t>(base);
    const uint32_t digest =
        ((((address ^ address >> 32) * 31 + width) * 31 + height) * 31 + pitch) * 31 + x_ * 8191 + y_;
    const bool agrees = digest == sycl::group_broadcast(sub_group(), digest);
    const uint32_t broken = (address % 64 != 0) | (width < 64 || width > kLimit) << 1 | (width % 4 != 0) << 2 |
                            (height < 1 || height > kLimit) << 3 | (pitch < width || pitch > kLimit) << 4 |
                            (pitch % 16 != 0) << 5 | (x_ * Atom::CopyBits % 32 != 0) << 6 |
                            (sycl::reduce_over_group(sub_group(), int{agrees}, sycl::plus<int>()) != kLanes) << 7 |
                            (shape_ != shape(Atom::AtomWidth / Atom::BlockCount, Atom::AtomHeight, Atom::BlockCount))
                                << 8;
    if (broken) {
      sycl::atomic_ref<uint32_t, sycl::memory_order::relaxed, sycl::memory_scope::device>(broken_rules.get()) |= broken;
    }
    return !broken;
  }

  // The memory of this lane's element `slot`, or null outside the surface. An image holds blocks, rows, then columns.
  template <class Atom, class T>
  T* locate(int slot) const {
    constexpr int kBytes = Atom::CopyBits / 8, kRowBytes = Atom::AtomWidth / Atom::BlockCount * kBytes;
    static_assert(sizeof(T) <= kBytes && (kRowBytes & (kRowBytes - 1)) == 0, "not modelled");
    const int byte = (slot * kLanes + lane()) * int{sizeof(T)}, row = byte / kRowBytes;
    const int x = x_ * kBytes + row / Atom::AtomHeight * kRowBytes + byte % kRowBytes, y = y_ + row % Atom::AtomHeight;
    if (x < 0 || x >= surface_.width_bytes || y < 0 || y >= surface_.height) return nullptr;
    return reinterpret_cast<T*>(reinterpret_cast<uint64_t>(surface_.base) + int64_t{y} * surface_.pitch_bytes + x);
  }

 private:
  static constexpr int shape(int width, int height, int blocks) { return width << 16 | height << 8 | blocks; }

  Surface surface_;
  int shape_, x_ = 0, y_ = 0;
};

// The CPU device refuses a register count.
template <int kRegisters>
constexpr auto kernel_properties() {
  return sycl::ext::oneapi::experimental::properties{sycl::ext::oneapi::experimental::sub_group_size<kLanes>};
}

constexpr const char* kNamePrefix = "Xe emulator on ";
constexpr const char* kNoDevice =
    "the SYCL runtime finds no OpenCL CPU device for the emulator: install intel-opencl-rt, or run under "
    "`scripts/xpu.py run`";

inline bool is_candidate(const sycl::device& device) { return device.is_cpu(); }
inline bool runs_kernels(const sycl::device&) { return true; }

// Throws if any kernel has broken a rule since the last call.
inline void wait(sycl::queue& queue) {
  uint32_t broken = 0;
  queue.copy(broken_rules, &broken);
  queue.wait_and_throw();
  if (!broken) return;
  const uint32_t none = 0;
  queue.copy(&none, broken_rules).wait();
  std::string text = "a 2D block access that Intel's GPUs forbid";
  for (size_t rule = 0; rule < std::size(kRules); ++rule) {
    if (broken >> rule & 1) text += std::string("; ") + kRules[rule];
  }
  throw std::runtime_error(text);
}

}  // namespace nibble
