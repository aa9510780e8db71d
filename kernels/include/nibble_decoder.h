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

enum { NIBBLE_CAST = 0, NIBBLE_SIGMOID = 1, NIBBLE_ADD = 2, NIBBLE_SUB = 3, NIBBLE_MUL = 4 };
#define NIBBLE_MAP_RANK 6

// output = function(left, right), element by element. The output is dense; a stride of 0 broadcasts an input.
typedef struct NibbleMap {
  const void* left;
  const void* right;  // null for NIBBLE_CAST and NIBBLE_SIGMOID
  void* output;
  int64_t sizes[NIBBLE_MAP_RANK];  // the first `rank` count, outermost first
  int64_t left_strides[NIBBLE_MAP_RANK];
  int64_t right_strides[NIBBLE_MAP_RANK];
  int32_t rank;  // at least 1; the last axis has strides of 0 or 1
  int32_t function;
  int32_t input_type;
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
