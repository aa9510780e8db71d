// The decoder's launches. The kernels are the CUDA library's own; the mock adds the rules of their headers.
#ifndef NIBBLE_MOCK_DECODER_H_
#define NIBBLE_MOCK_DECODER_H_

#include "simt.h"

// Only after their stand-in for CUDA.
#include "../../kernels/cuda/gather.cu"
#include "../../kernels/cuda/map.cu"
#include "../../kernels/cuda/norm.cu"

namespace mock {

inline bool is_type(int type) { return type == NIBBLE_F32 || type == NIBBLE_F16 || type == NIBBLE_BF16; }

inline void check_map(const NibbleMap& map) {
  REQUIRE(is_type(map.input_type) && is_type(map.output_type));
  REQUIRE(map.function >= NIBBLE_CAST && map.function <= NIBBLE_MUL);
  REQUIRE((map.right != nullptr) == (map.function >= NIBBLE_ADD));
  REQUIRE(map.output != map.left && map.output != map.right);
  REQUIRE(map.rank >= 1 && map.rank <= NIBBLE_MAP_RANK);
  for (int axis = 0; axis < map.rank; ++axis) REQUIRE(map.sizes[axis] >= 1);
  REQUIRE(map.left_strides[map.rank - 1] == 0 || map.left_strides[map.rank - 1] == 1);
  REQUIRE(map.right_strides[map.rank - 1] == 0 || map.right_strides[map.rank - 1] == 1);
}

inline void check_norm(const NibbleNorm& norm) {
  REQUIRE(is_type(norm.type) && norm.rows >= 1 && norm.width >= 1);
  REQUIRE(!norm.skip || norm.skip_rows >= 1);
  REQUIRE(norm.output != norm.input && norm.output != norm.skip && norm.output != norm.sum);
  REQUIRE(!norm.sum || (norm.sum != norm.input && norm.sum != norm.skip));
}

inline void check_gather(const NibbleGather& gather) {
  REQUIRE(is_type(gather.type) && gather.output != gather.table);
  REQUIRE(gather.outer >= 1 && gather.entries >= 1 && gather.count >= 1 && gather.width >= 1);
  REQUIRE((gather.scales != nullptr) == (gather.bits != 0));
  if (gather.bits == 0) return;
  REQUIRE(gather.bits == 2 || gather.bits == 4 || gather.bits == 8);
  REQUIRE(gather.line >= 1 && gather.width % gather.line == 0);
  REQUIRE(gather.block >= 16 && (gather.block & (gather.block - 1)) == 0);
}

}  // namespace mock

#endif  // NIBBLE_MOCK_DECODER_H_
