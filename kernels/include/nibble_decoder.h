// The part of the C ABI that keeps a whole decoder on the GPU. Only the CUDA library has it.
//
// The rules of nibble_kernels.h hold, but tensors here are aligned only to their element. Sums are f32, and each result
// is rounded once. No launch is empty, and no output overlaps an input.
#ifndef NIBBLE_DECODER_H_
#define NIBBLE_DECODER_H_

#include "nibble_kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

#define NIBBLE_MAP_RANK 6
#define NIBBLE_MAP_INPUTS 4
#define NIBBLE_MAP_STEPS 16
#define NIBBLE_MAP_DEPTH 4

// A step below NIBBLE_MAP_INPUTS pushes that input onto a stack. The others replace its top one or two entries.
enum {
  NIBBLE_MAP_NEG = NIBBLE_MAP_INPUTS,
  NIBBLE_MAP_RECIPROCAL,
  NIBBLE_MAP_EXP,
  NIBBLE_MAP_LOG,
  NIBBLE_MAP_RELU,
  NIBBLE_MAP_SIGMOID,
  NIBBLE_MAP_SOFTPLUS,
  NIBBLE_MAP_TANH,
  NIBBLE_MAP_GELU,  // by tanh
  NIBBLE_MAP_ADD,   // From here on they take two. The top is the right operand.
  NIBBLE_MAP_SUB,
  NIBBLE_MAP_MUL,
  NIBBLE_MAP_DIV,
  NIBBLE_MAP_AT_LEAST,  // These two keep a NaN on the left.
  NIBBLE_MAP_AT_MOST,
};

typedef struct NibbleMapInput {
  const void* array;                 // null from the first unused input on
  int64_t strides[NIBBLE_MAP_RANK];  // one of 0 broadcasts
  int32_t type;
} NibbleMapInput;

// Evaluates a formula element by element. Its steps leave one entry on the stack, and never more than NIBBLE_MAP_DEPTH.
typedef struct NibbleMap {
  NibbleMapInput inputs[NIBBLE_MAP_INPUTS];
  void* output;                    // rows of the last axis, `output_stride` apart
  int64_t sizes[NIBBLE_MAP_RANK];  // the first `rank` count, outermost first
  int64_t output_stride;
  int32_t steps[NIBBLE_MAP_STEPS];
  int32_t step_count;
  int32_t rank;  // at least 1
  int32_t output_type;
} NibbleMap;

// output[outer][i] = table[outer][indices[i]], where each of those is `width` elements.
//
// With `bits`, the table's elements are unsigned codes, lowest first within a byte, and become (code - zero) * scale.
// They then form lines of `line` codes, each padded to a whole byte, and a line has a scale and a zero for each
// `block`.
typedef struct NibbleGather {
  const void* table;
  const void* scales;      // [line][ceil(line / block)] of `type`; null without `bits`
  const uint8_t* zeros;    // the same, packed as the codes and padded likewise; or null for 2^(bits - 1)
  const int32_t* indices;  // a negative one counts from the end; one outside the table gives zeros
  void* output;
  int64_t outer;
  int64_t entries;
  int64_t count;  // of indices
  int64_t width;  // with `bits`, a multiple of `line`
  int32_t type;
  int32_t bits;  // 0, 2, 4 or 8
  int32_t line;
  int32_t block;  // a power of two from 16 up
} NibbleGather;

NIBBLE_EXPORT NibbleStatus nibble_map(NibbleQueue queue, const NibbleMap* map);
NIBBLE_EXPORT NibbleStatus nibble_gather(NibbleQueue queue, const NibbleGather* gather);

// From the first call to the second, which the same thread makes, launches and device-to-device copies on the stream
// are recorded and not run. Any thread may allocate meanwhile. If one frees or waits for the device, that call succeeds
// but the recording may fail; a failure here leaves the stream and the device usable. Only a stream of our own records.
NIBBLE_EXPORT NibbleStatus nibble_record_begin(NibbleQueue queue);
NIBBLE_EXPORT NibbleStatus nibble_record_end(NibbleQueue queue, void** recording);
// On any stream of the device.
NIBBLE_EXPORT NibbleStatus nibble_replay(NibbleQueue queue, void* recording);
// A replay that is already enqueued still runs.
NIBBLE_EXPORT NibbleStatus nibble_record_destroy(int32_t device, void* recording);

// What is enqueued on `queue` from now on waits for what `leader`, another stream of its device, holds now.
NIBBLE_EXPORT NibbleStatus nibble_stream_follow(NibbleQueue queue, void* leader_stream);

#ifdef __cplusplus
}
#endif

#endif  // NIBBLE_DECODER_H_
