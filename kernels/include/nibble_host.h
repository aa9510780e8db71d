// The part of the C ABI for mixtures that keep some experts in the host's memory. Only the CUDA library has it; the
// rules of nibble_kernels.h hold.
//
// Each expert has a place. The first places are the host's, in pinned memory, and the others are the device's.
#ifndef NIBBLE_HOST_H_
#define NIBBLE_HOST_H_

#include "nibble_kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

// Lets the device read and write whole pages of the caller's own memory, at the same address. Unpinning waits for the
// device, and for the recordings that other threads have open, so its caller holds no lock that one of those needs.
NIBBLE_EXPORT NibbleStatus nibble_pin(int32_t device, void* pointer, size_t bytes);
NIBBLE_EXPORT NibbleStatus nibble_unpin(int32_t device, void* pointer);
// As nibble_stream_synchronize, but the thread sleeps, and so leaves its core to those that compute.
NIBBLE_EXPORT NibbleStatus nibble_stream_sleep(NibbleQueue queue);

// ---- Few tokens: the host computes its own experts ----

// In pinned memory, and zero at first. One stream uses it, and one of the host's threads polls it.
typedef struct NibbleMailbox {
  uint32_t is_asking;   // the device sets it to 1 once the whole request is there, and the host to 0 once the answer is
  uint32_t hand_overs;  // how many have run, asking or not; it never changes before `is_asking`, and wraps around
  int32_t layer;        // this and the next are those of the latest request
  int32_t tokens;
  uint32_t is_activating;  // as `is_asking`, for the answer's activations alone; it is set and cleared before that
} NibbleMailbox;

// The routes of some tokens, as nibble_route has made them.
typedef struct NibbleRoutes {
  const int32_t* experts_of_routes;
  const int32_t* rows_of_routes;
  const int32_t* places;  // [expert]
  int32_t tokens;
  int32_t top_k;
  int32_t host_places;
} NibbleRoutes;

// Asks the host for its routes, if it has any; the pinned arrays are written either way. The mailbox is not asking when
// it starts. The previous launch may write any of the inputs.
typedef struct NibbleHandOver {
  NibbleRoutes routes;
  const void* input;          // [tokens][row_bytes], aligned to 2 bytes
  void* sent_input;           // pinned: a copy of it
  int32_t* places_of_routes;  // pinned: [route]
  NibbleMailbox* mailbox;
  uint32_t* hand_overs;  // the device's own count, which is cheaper to read than the mailbox's
  int32_t layer;
  int32_t row_bytes;
} NibbleHandOver;

// Waits until a flag is cleared, with no kernel running meanwhile. Then, for each of the host's routes,
// output[rows_of_routes[route]] begins with answers[route]. A hand-over's last collect waits for `is_asking`.
typedef struct NibbleCollect {
  NibbleRoutes routes;
  const uint32_t* flag;  // one of the mailbox's
  const float* answers;  // pinned: [route][width]
  float* output;         // [row][stride]
  int32_t width;         // a multiple of 8
  int32_t stride;        // a multiple of 8
} NibbleCollect;

NIBBLE_EXPORT NibbleStatus nibble_hand_over(NibbleQueue queue, const NibbleHandOver* hand_over);
NIBBLE_EXPORT NibbleStatus nibble_collect(NibbleQueue queue, const NibbleCollect* collect);

// ---- Many tokens: a GEMM runs over one range of places after another ----

// Keeps the tiles whose experts have a place in the range, in their order, with `place - first_place` for the expert.
// The other slots follow them, unused. There may be no tile at all.
typedef struct NibbleSelect {
  const NibbleTile* tiles;
  NibbleTile* selected;
  const int32_t* places;  // [expert]
  int32_t tile_slots;     // of both tables
  int32_t first_place;
  int32_t place_count;
} NibbleSelect;

// The host's weights are NibbleWeights, but for the order of each strip's `values`, which is the CPU's:
//   16 bits:        T[depth][16 channels]
//   4 and 8 bits:   [line][16 channels][word of 32 bits]. At 8 bits, byte b of a word is depth 4 * line + b. At 4 bits,
//                   its low half is depth 8 * line + b, and its high half 4 more. FP4 codes are plain E2M1.
// This writes such values, which the device can read, elsewhere in the order that the GEMMs read.
typedef struct NibbleArrange {
  const void* from;
  void* to;
  int32_t strips;  // of all experts together
  int32_t depth;   // padded
  int32_t bits;
  int32_t is_fp4;
  int32_t type;  // T
} NibbleArrange;

NIBBLE_EXPORT NibbleStatus nibble_select(NibbleQueue queue, const NibbleSelect* select);
NIBBLE_EXPORT NibbleStatus nibble_arrange(NibbleQueue queue, const NibbleArrange* arrange);

#ifdef __cplusplus
}
#endif

#endif  // NIBBLE_HOST_H_
