// Enqueues kernels. A failure is thrown, and becomes a status at the C ABI.
#pragma once

#include <stdexcept>

#include "nibble_kernels.h"
#include "platform.hpp"

namespace nibble {

constexpr int ceil_div(int64_t count, int size) { return static_cast<int>((count + size - 1) / size); }

inline void require(bool condition, const char* otherwise) {
  if (!condition) throw std::runtime_error(otherwise);
}

// `Body` is the kernel's name too. It has `kSubGroups`, `kRegisters` and `run(arguments, work_group)`.
template <class Body, class Arguments>
struct Kernel {
  Arguments arguments;

  void operator()([[maybe_unused]] sycl::nd_item<2> item) const {
#ifdef __SYCL_DEVICE_ONLY__
    Body::run(arguments, item.get_group());
#endif
  }

  auto get(sycl::ext::oneapi::experimental::properties_tag) const { return kernel_properties<Body::kRegisters>(); }
};

// A grid of work-groups, in which those of a row start together.
template <class Body, class Arguments>
void launch(sycl::queue& queue, size_t rows, size_t columns, const Arguments& arguments) {
  constexpr size_t kItems = Body::kSubGroups * kLanes;
  const sycl::nd_range<2> range({rows, columns * kItems}, {1, kItems});
  queue.parallel_for<Body>(range, Kernel<Body, Arguments>{arguments});
}

}  // namespace nibble
