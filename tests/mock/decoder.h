// The decoder's launches. The kernels are the CUDA library's own; the mock adds the rules of their headers.
#ifndef NIBBLE_MOCK_DECODER_H_
#define NIBBLE_MOCK_DECODER_H_

#include "attention_rules.h"
#include "expert_cache.h"
#include "host_rules.h"
#include "nibble_decoder.h"
#include "nibble_memory.h"
#include "nibble_sampling.h"
#include "norm_rules.h"
#include "simt.h"
#include "system.h"

namespace mock {

// Enqueues the CUDA library's own kernels, to run on the emulation.
NibbleStatus emulate(NibbleQueue queue, const std::function<void(const nibble::Target&)>& launch);

// For a launch with no rules of its own.
template <class Arguments>
void check(const Arguments&) {}

inline void check(const NibbleMap& map) {
  REQUIRE(is_type(map.output_type) && map.rank >= 1 && map.rank <= NIBBLE_MAP_RANK);
  for (int axis = 0; axis < map.rank; ++axis) REQUIRE(map.sizes[axis] >= 1);
  REQUIRE(map.output_stride >= map.sizes[map.rank - 1] && map.step_count <= NIBBLE_MAP_STEPS);
  int depth = 0;
  for (int index = 0; index < map.step_count; ++index) {
    const int step = map.steps[index];
    const bool is_input = step < NIBBLE_MAP_INPUTS;
    REQUIRE(!is_input || (map.inputs[step].array && map.inputs[step].array != map.output));
    depth += is_input - (step >= NIBBLE_MAP_ADD);
    REQUIRE(step <= NIBBLE_MAP_AT_MOST && depth >= 1 && depth <= NIBBLE_MAP_DEPTH);
  }
  REQUIRE(depth == 1);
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

inline void check(const NibbleSample& sample) {
  REQUIRE(is_type(sample.type) && sample.rows >= 1 && sample.count >= 1);
  REQUIRE(sample.vocabulary >= 1 && sample.vocabulary <= 1 << NIBBLE_TOKEN_BITS);
}

inline void check(const NibbleUpload& upload) {
  const auto phase = [](const void* address) { return reinterpret_cast<uintptr_t>(address) % NIBBLE_UPLOAD_ALIGNMENT; };
  REQUIRE(upload.bytes >= 1 && phase(upload.to) == phase(upload.from));
}

}  // namespace mock

#define NIBBLE_ENTRY(name, Arguments, action)                                    \
  NibbleStatus nibble_##name(NibbleQueue queue, const Arguments* arguments) {    \
    return mock::emulate(queue, [&](const nibble::Target& target) {              \
      mock::check(*arguments);                                                   \
      nibble::launch_##name(*arguments, target);                                 \
      target.device.stream(target.stream).fresh = mock::fresh_after(*arguments); \
    });                                                                          \
  }

#endif  // NIBBLE_MOCK_DECODER_H_
