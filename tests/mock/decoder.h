// The decoder's launches. The kernels are the CUDA library's own; the mock adds the rules of their headers.
#ifndef NIBBLE_MOCK_DECODER_H_
#define NIBBLE_MOCK_DECODER_H_

#include "nibble_attention.h"
#include "nibble_decoder.h"
#include "nibble_sampling.h"
#include "simt.h"

namespace mock {

// Enqueues the CUDA library's own kernels, to run on the emulation.
NibbleStatus emulate(NibbleQueue queue, const std::function<void(const nibble::Target&)>& launch);

// For a launch with no rules of its own.
template <class Arguments>
void check(const Arguments&) {}

inline bool is_type(int type) { return type == NIBBLE_F32 || type == NIBBLE_F16 || type == NIBBLE_BF16; }

inline void check(const NibbleMap& map) {
  REQUIRE(is_type(map.input_type) && is_type(map.output_type));
  REQUIRE(map.function >= NIBBLE_CAST && map.function <= NIBBLE_MUL);
  REQUIRE((map.right != nullptr) == (map.function >= NIBBLE_ADD));
  REQUIRE(map.output != map.left && map.output != map.right);
  REQUIRE(map.rank >= 1 && map.rank <= NIBBLE_MAP_RANK);
  for (int axis = 0; axis < map.rank; ++axis) REQUIRE(map.sizes[axis] >= 1);
  REQUIRE(map.left_strides[map.rank - 1] == 0 || map.left_strides[map.rank - 1] == 1);
  REQUIRE(map.right_strides[map.rank - 1] == 0 || map.right_strides[map.rank - 1] == 1);
}

inline void check(const NibbleNorm& norm) {
  REQUIRE(is_type(norm.type) && norm.rows >= 1 && norm.width >= 1);
  REQUIRE(!norm.skip || norm.skip_rows >= 1);
  REQUIRE(norm.output != norm.input && norm.output != norm.skip && norm.output != norm.sum);
  REQUIRE(!norm.sum || (norm.sum != norm.input && norm.sum != norm.skip));
  REQUIRE((norm.router != nullptr) == (norm.experts > 0) && (norm.logits != nullptr) == (norm.experts > 0));
  REQUIRE(!norm.logits || (norm.logits != norm.input && norm.logits != norm.skip && norm.logits != norm.output));
}

inline void check(const NibbleGather& gather) {
  REQUIRE(is_type(gather.type) && gather.output != gather.table);
  REQUIRE(gather.outer >= 1 && gather.entries >= 0 && gather.count >= 1 && gather.width >= 1);
  REQUIRE((gather.scales != nullptr) == (gather.bits != 0));
  if (gather.bits == 0) return;
  REQUIRE(gather.bits == 2 || gather.bits == 4 || gather.bits == 8);
  REQUIRE(gather.line >= 1 && gather.width % gather.line == 0);
  REQUIRE(gather.block >= 16 && (gather.block & (gather.block - 1)) == 0);
}

inline void check(const NibbleAttention& a) {
  REQUIRE(is_type(a.type) && a.batch >= 1 && a.tokens >= 1 && int64_t{a.tokens} * a.heads <= NIBBLE_MAX_POSITIONS);
  REQUIRE(a.kv_heads >= 1 && a.heads >= a.kv_heads && a.heads % a.kv_heads == 0);
  REQUIRE(a.head_dim >= 8 && a.head_dim <= NIBBLE_MAX_HEAD_DIM && a.head_dim % 8 == 0);
  REQUIRE(a.rotary_size >= 0 && a.rotary_size <= a.head_dim && a.rotary_size % 16 == 0);
  REQUIRE(a.capacity >= 1 && a.capacity <= NIBBLE_MAX_POSITIONS && a.past_capacity <= a.capacity);
  REQUIRE(a.past_capacity == a.capacity || (a.past_key != a.present_key && a.past_value != a.present_value));
  REQUIRE(a.present_key != a.present_value && a.present_key != a.past_value && a.present_value != a.past_key);
  REQUIRE(a.window >= 1 && a.window <= NIBBLE_MAX_POSITIONS);
  REQUIRE(!a.window_cache || (a.past_capacity == a.capacity && a.capacity >= a.window));
  REQUIRE((a.query_gain != nullptr) == (a.key_gain != nullptr));
  REQUIRE(a.max_length >= 1 && (a.window_cache || a.max_length <= a.capacity));
  if (a.tile_rows != NIBBLE_HOPPER_TILE) {
    REQUIRE((a.tile_rows == 16 || a.tile_rows == 64) && a.splits >= 1 && a.split_keys % 64 == 0);
    return;
  }
  REQUIRE(a.splits == 1 && a.type != NIBBLE_F32 && a.scale > 0 && a.softcap == 0);
  for (const void* array : {a.output, a.present_key, a.present_value})
    REQUIRE(reinterpret_cast<size_t>(array) % 16 == 0);
}

inline void check(const NibbleSample& sample) {
  REQUIRE(is_type(sample.type) && sample.rows >= 1);
  REQUIRE(sample.vocabulary >= 1 && sample.vocabulary <= 1 << NIBBLE_TOKEN_BITS);
}

}  // namespace mock

#define NIBBLE_ENTRY(name, Arguments, action)                                 \
  NibbleStatus nibble_##name(NibbleQueue queue, const Arguments* arguments) { \
    return mock::emulate(queue, [&](const nibble::Target& target) {           \
      mock::check(*arguments);                                                \
      nibble::launch_##name(*arguments, target);                              \
    });                                                                       \
  }

#endif  // NIBBLE_MOCK_DECODER_H_
