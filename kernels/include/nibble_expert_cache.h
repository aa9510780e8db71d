// The part of the C ABI that moves experts from the host's places to the device's, and computes them there with the
// host's bits. Only the CUDA library has it; the rules of nibble_kernels.h and nibble_host.h hold. The previous launch
// may write any of the inputs.
#ifndef NIBBLE_EXPERT_CACHE_H_
#define NIBBLE_EXPERT_CACHE_H_

#include "nibble_kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

// The tiles that nibble_route has made, with at most this many rows each, and where their experts are.
#define NIBBLE_TWIN_TILE_ROWS 4
typedef struct NibblePlacedTiles {
  const NibbleTile* tiles;
  int32_t* places;  // [expert]
  int32_t tile_slots;
  int32_t host_places;
} NibblePlacedTiles;

// Two places whose weights are to be exchanged, each counted from its side's first. Both are -1 if none are.
typedef struct NibbleSwap {
  int32_t host;
  int32_t device;
} NibbleSwap;

// Each expert's score becomes `decay` times what it was, plus its rows. Then the host's best expert with rows takes the
// place of the device's worst without, if the square roots of their scores differ by more than `margin`.
typedef struct NibblePromote {
  NibblePlacedTiles tiles;
  float* scores;     // [experts]
  NibbleSwap* swap;  // out
  int32_t experts;   // those with logits, at most 4096; shared ones stay where they are
  float decay;
  float margin;
} NibblePromote;

// How a quantized layer's `values` are coded.
typedef struct NibbleCoding {
  int32_t bits;
  int32_t is_fp4;
  int32_t type;  // T
} NibbleCoding;

// Carries out a swap, in every array of both projections. The two sides have the same arrays.
typedef struct NibbleExchange {
  NibbleWeights host[2];  // pinned
  NibbleWeights device[2];
  const NibbleSwap* swap;
  NibbleCoding codings[2];
} NibbleExchange;

// Copies one projection of each tile's expert that is on the host. It becomes the expert of `device` that has the
// number of the tile's slot. It may run beside the previous launch, which must leave its arrays alone.
typedef struct NibbleFetch {
  NibbleWeights host;    // pinned
  NibbleWeights device;  // with an expert for each slot; if it has fewer channels, it gets the first
  NibblePlacedTiles tiles;
  NibbleCoding coding;
} NibbleFetch;

// A projection of the rows whose experts are on the device, with exactly the bits that the CPU's `Experts` give:
// output[row] = activation(input[gather[row]] * weights^T * multipliers + biases). Integers are not prescaled.
#define NIBBLE_TWIN_ATOM_BYTES 144
typedef struct NibbleTwin {
  NibbleWeights weights;  // of the device's places, with multipliers
  NibbleWeights fetched;  // as nibble_fetch has left them, for their channels of the other rows; or all zero
  NibblePlacedTiles tiles;
  const void* input;      // aligned to its element
  const int32_t* gather;  // or null for the row itself
  void* scratch;          // NIBBLE_TWIN_ATOM_BYTES for each 64 of the padded depth of each input row
  float* output;
  NibbleActivation activation;
  NibbleCoding coding;
  int32_t input_type;
  int32_t input_rows;
  int32_t input_width;
  int32_t input_stride;
  int32_t is_coarse;      // whether activations are one row of int8 codes, and not two
  int32_t output_width;   // the real channels, halved by a gate
  int32_t output_stride;  // those rounded up to 8, with zeros
} NibbleTwin;

NIBBLE_EXPORT NibbleStatus nibble_promote(NibbleQueue queue, const NibblePromote* promote);
NIBBLE_EXPORT NibbleStatus nibble_exchange(NibbleQueue queue, const NibbleExchange* exchange);
NIBBLE_EXPORT NibbleStatus nibble_fetch(NibbleQueue queue, const NibbleFetch* fetch);
NIBBLE_EXPORT NibbleStatus nibble_twin(NibbleQueue queue, const NibbleTwin* twin);

#ifdef __cplusplus
}
#endif

#endif  // NIBBLE_EXPERT_CACHE_H_
