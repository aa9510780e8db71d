// SYCL-TLA's DPAS and 2D block atoms, as the GEMMs use them.
//
// The kernels take the atoms without CuTe's tensors: every operand is loaded in the order in which DPAS reads it, so
// there is no layout to derive, and a unit compiles in a tenth of the time.
#pragma once

// clang-format off: each needs the one before it.
#include <cute/config.hpp>
#include <cute/int_tuple.hpp>
#include <cute/util/sycl_vec.hpp>
#include <cute/arch/copy_xe_2d.hpp>
#include <cute/arch/mma_xe.hpp>
#include <cute/util/xe_split_barrier.hpp>
// clang-format on

#include "platform.hpp"

namespace nibble {

// One DPAS makes this many rows of a strip, which is 16 channels.
constexpr int kFragmentRows = 8;
// A line of weights holds one 32-bit word for each channel of a strip.
constexpr int kLineBytes = 64;

// Lane n holds column n.
using Fragment = Vector<float, kFragmentRows>;

// A 2D block atom on one surface. `x` counts the atom's own elements.
template <class Atom>
class Block {
 public:
  explicit Block(const Surface& surface)
      : payload_(surface, Atom::AtomWidth / Atom::BlockCount, Atom::AtomHeight, Atom::BlockCount) {}

  // Fills or stores `registers`, which are made of `T`.
  template <class T, class Registers>
  void copy(int x, int y, Registers& registers) {
    static_assert(sizeof(Registers) * kLanes == Atom::CopyBits / 8 * Atom::AtomHeight * Atom::AtomWidth);
    Atom::copy(payload_.at(x, y), reinterpret_cast<T*>(&registers));
  }

  void prefetch(int x, int y) { Atom::copy(payload_.at(x, y)); }

 private:
  Payload payload_;
};

template <int kLines>
using LineLoad = Block<cute::XE_LOAD_2D<32, kLines, kLanes>>;

}  // namespace nibble
