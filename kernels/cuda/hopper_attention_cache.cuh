// A cache as Hopper's copy engine (TMA) knows it.
#pragma once

#include "driver.cuh"
#include "hopper_attention.cuh"

namespace nibble::attending {

struct HopperCache {
  CUtensorMap keys, values;
  Cache pool;
  int box_rows;  // that one copy brings: a whole tile of keys, or a power of two that divides it and a page
};

}  // namespace nibble::attending
