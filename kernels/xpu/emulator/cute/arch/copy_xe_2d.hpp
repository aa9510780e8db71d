// SYCL-TLA's plain 2D block atoms in software. Each keeps the original's constants and its limits on the shape.
#pragma once

#define XE_LOAD_2D HardwareLoad
#define XE_STORE_2D HardwareStore
#define XE_PREFETCH_2D HardwarePrefetch
#include_next <cute/arch/copy_xe_2d.hpp>
#undef XE_LOAD_2D
#undef XE_STORE_2D
#undef XE_PREFETCH_2D

#include "platform.hpp"

namespace cute {

template <int Bits, int Height, int Width, int BlockWidth = 0>
struct XE_PREFETCH_2D : HardwarePrefetch<Bits, Height, Width> {
  NIBBLE_ATOM static void copy(const int* payload) { nibble::Payload::of(payload).is_legal<XE_PREFETCH_2D>(); }
};

template <int Bits, int Height, int Width, int BlockWidth = Width>
struct XE_LOAD_2D : HardwareLoad<Bits, Height, Width, BlockWidth> {
  // An illegal load gives all ones, which are NaN in every float type.
  template <class T>
  NIBBLE_ATOM static void copy(const int* words, T* registers) {
    const auto& payload = nibble::Payload::of(words);
    const bool legal = payload.is_legal<XE_LOAD_2D>();
    NIBBLE_UNROLL
    for (int slot = 0; slot < Bits / 8 * Height * Width / nibble::kLanes / int{sizeof(T)}; ++slot) {
      const T* memory = payload.locate<XE_LOAD_2D, T>(slot);
      registers[slot] = !legal ? T(-1) : memory ? *memory : T(0);
    }
  }
};

template <int Bits, int Height, int Width>
struct XE_STORE_2D : HardwareStore<Bits, Height, Width> {
  template <class T>
  NIBBLE_ATOM static void copy(const int* words, const T* registers) {
    const auto& payload = nibble::Payload::of(words);
    if (!payload.is_legal<XE_STORE_2D>()) return;
    NIBBLE_UNROLL
    for (int slot = 0; slot < Bits / 8 * Height * Width / nibble::kLanes / int{sizeof(T)}; ++slot) {
      if (T* memory = payload.locate<XE_STORE_2D, T>(slot)) *memory = registers[slot];
    }
  }
};

}  // namespace cute
