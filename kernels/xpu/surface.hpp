// What the hardware's atoms and the emulator's have in common.
#pragma once

#include <cstdint>
#include <sycl/sycl.hpp>

namespace nibble {

constexpr int kLanes = 16;

// A sub-group's registers form one image of bytes, in which element v of lane l lies at (16v + l) * sizeof(T).
template <class T, int kCount>
using Vector = T __attribute__((ext_vector_type(kCount)));

// A matrix in memory, for 2D block accesses. Outside it, loads give zero and stores are dropped.
struct Surface {
  const void* base;
  int width_bytes;
  int height;
  int pitch_bytes;
};

inline sycl::sub_group sub_group() { return sycl::ext::oneapi::this_work_item::get_sub_group(); }
inline int lane() { return static_cast<int>(sub_group().get_local_linear_id()); }

}  // namespace nibble
