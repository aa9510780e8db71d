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

enum {
  NIBBLE_ROW_SOFTMAX,
  NIBBLE_ROW_UNIT,     // divides by the L2 norm; a row of zeros stays one
  NIBBLE_ROW_SUM,      // gives one element
  NIBBLE_ROW_TOP,      // the `count` largest in order. NaN is the largest, and of equals the first comes first
  NIBBLE_ROW_GATHER,   // the `count` that the indices name
  NIBBLE_ROW_SCATTER,  // the row, with the updates where the indices say. Of equal indices the last counts
};

// A function of each row. A negative index counts from the end; one outside the row gives NaN.
typedef struct NibbleRowwise {
  const void* input;       // [rows] rows of `width`, `input_stride` apart
  const int32_t* indices;  // [index_rows][count], `index_step` apart
  const void* updates;     // [index_rows][count]
  void* output;            // dense; NIBBLE_ROW_TOP's may be null
  int64_t* positions;      // [rows][count], where NIBBLE_ROW_TOP found its elements; or null
  int64_t rows;
  int64_t index_rows;  // later rows have no updates
  int64_t input_stride;
  int32_t width;
  int32_t count;
  int32_t index_step;  // 2 for the lower halves of int64
  int32_t function;
  int32_t type;
} NibbleRowwise;

// Rotates the first 2 * pairs elements of each head. A pair's angle is that of its token's position in one of three
// streams. Those have `sections` pairs each: one after another or, with `take_turns`, pair i in stream i % 3 while that
// lasts and else in the first. Every position lies within the tables.
typedef struct NibbleRotary {
  const void* input;         // [batch][tokens][heads][head_dim]; with `heads_first`, [batch][heads][tokens][head_dim]
  const int32_t* positions;  // [stream][batch][tokens]; with `is_offset`, only that of every sequence's first token
  const void* cosines;       // [position][columns]
  const void* sines;         // the same
  void* output;
  int32_t batch;
  int32_t tokens;
  int32_t heads;
  int32_t head_dim;
  int32_t pairs;
  int32_t columns;
  int32_t sections[3];
  int32_t take_turns;
  int32_t interleaved;  // whether neighbours rotate together, rather than the two halves
  int32_t heads_first;
  int32_t is_offset;
  int32_t type;
} NibbleRotary;

#define NIBBLE_HEAD_PADDING 64

// output[token][head] = weights[head] * input[token][head]. A GPU multiplies f32 in TF32.
typedef struct NibbleHeadProduct {
  const void* input;    // [tokens][heads] rows of `depth`, `input_stride` apart
  const void* weights;  // [heads][width][depth], with zeros that pad both to multiples of NIBBLE_HEAD_PADDING
  void* output;         // [tokens][heads][width]
  int64_t input_stride;
  int32_t tokens;
  int32_t heads;
  int32_t depth;
  int32_t width;
  int32_t type;
} NibbleHeadProduct;

NIBBLE_EXPORT NibbleStatus nibble_rowwise(NibbleQueue queue, const NibbleRowwise* rowwise);
NIBBLE_EXPORT NibbleStatus nibble_rotary(NibbleQueue queue, const NibbleRotary* rotary);
NIBBLE_EXPORT NibbleStatus nibble_head_product(NibbleQueue queue, const NibbleHeadProduct* product);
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
