// What the kernels need of an Intel GPU besides SYCL-TLA's atoms. The emulator has its own file of this name.
#pragma once

#include <algorithm>
#include <sycl/ext/intel/experimental/grf_size_properties.hpp>

#include "surface.hpp"

// Arrays stay in registers only if every index is a constant.
#define NIBBLE_UNROLL _Pragma("unroll")

extern "C" {
SYCL_EXTERNAL int* __builtin_IB_subgroup_createBlock2DAddressPayload(long, int, int, int, int, int, int, int, int);
SYCL_EXTERNAL void __builtin_IB_subgroup_setBlock2DAddressPayloadBlockX(int*, int);
SYCL_EXTERNAL void __builtin_IB_subgroup_setBlock2DAddressPayloadBlockY(int*, int);
}

namespace nibble {

// The register that tells a 2D block atom where to go.
class Payload {
 public:
  Payload([[maybe_unused]] const Surface& surface, int width, int height, int blocks) {
#ifdef __SYCL_DEVICE_ONLY__
    words_ = __builtin_IB_subgroup_createBlock2DAddressPayload(reinterpret_cast<long>(surface.base),
                                                               surface.width_bytes - 1, surface.height - 1,
                                                               surface.pitch_bytes - 1, 0, 0, width, height, blocks);
#endif
  }

  const int* at(int x, int y) {
#ifdef __SYCL_DEVICE_ONLY__
    __builtin_IB_subgroup_setBlock2DAddressPayloadBlockX(words_, x);
    __builtin_IB_subgroup_setBlock2DAddressPayloadBlockY(words_, y);
#endif
    return words_;
  }

 private:
  int* words_;
};

template <int kRegisters>
constexpr auto kernel_properties() {
  return sycl::ext::oneapi::experimental::properties{sycl::ext::oneapi::experimental::sub_group_size<kLanes>,
                                                     sycl::ext::intel::experimental::grf_size<kRegisters>};
}

constexpr const char* kNamePrefix = "";
constexpr const char* kNoDevice =
    "the SYCL runtime finds no Intel GPU: install Intel's compute runtime (libze-intel-gpu1 and libze1 on Debian and "
    "Ubuntu), and make sure that this user may open /dev/dri/renderD*";

inline bool is_candidate(const sycl::device& device) {
  return device.is_gpu() && device.get_info<sycl::info::device::vendor_id>() == 0x8086;
}

// The GPUs whose narrowest sub-group is 16 are those with 16-wide DPAS and 2D block accesses.
inline bool runs_kernels(const sycl::device& device) {
  const auto sizes = device.get_info<sycl::info::device::sub_group_sizes>();
  return device.has(sycl::aspect::ext_intel_matrix) && !sizes.empty() &&
         *std::min_element(sizes.begin(), sizes.end()) == kLanes;
}

inline void wait(sycl::queue& queue) { queue.wait_and_throw(); }

}  // namespace nibble
