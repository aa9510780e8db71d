// The C ABI between the plugin and a GPU kernel library. The plugin decides; the library only launches.
//
// It is private: both sides ship together, and the plugin refuses a library with another NIBBLE_ABI_VERSION.
// No function throws or changes the caller's current device, and all may be called from any thread.
// Pointers in the launch structures are device pointers, aligned to 16 bytes unless their comment says otherwise.
#ifndef NIBBLE_KERNELS_H_
#define NIBBLE_KERNELS_H_

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define NIBBLE_ABI_VERSION 7
#define NIBBLE_EXPORT __attribute__((visibility("default")))

// After a failure, nibble_last_error() has the text, and the library stays usable if the device does.
typedef int32_t NibbleStatus;
enum { NIBBLE_OK = 0, NIBBLE_OUT_OF_MEMORY = 1, NIBBLE_FAILED = 2 };

enum { NIBBLE_F32 = 0, NIBBLE_F16 = 1, NIBBLE_BF16 = 2 };

typedef struct NibbleDeviceInfo {
  char name[256];
  uint64_t memory_bytes;
  int32_t capability;  // 90 for sm_90
  int32_t multiprocessors;
  int32_t shared_bytes_per_block;  // the most that one block may ask for
  int32_t shared_bytes_per_multiprocessor;
  int32_t has_kernels;  // whether the library holds code that this device runs
} NibbleDeviceInfo;

// Where work is enqueued. The stream may be another library's, or null for the default stream.
typedef struct NibbleQueue {
  int32_t device;
  void* stream;
} NibbleQueue;

NIBBLE_EXPORT int32_t nibble_abi_version(void);
// The calling thread's last failure; valid until its next call.
NIBBLE_EXPORT const char* nibble_last_error(void);

// Fails, with the reason, where there is no driver or no device.
NIBBLE_EXPORT NibbleStatus nibble_device_count(int32_t* count);
NIBBLE_EXPORT NibbleStatus nibble_device_info(int32_t device, NibbleDeviceInfo* info);
// The device that the calling thread has selected, as ORT's CUDA provider does before it creates or runs kernels.
NIBBLE_EXPORT NibbleStatus nibble_current_device(int32_t* device);

// Aligned to 256 bytes. Freeing waits for the device.
NIBBLE_EXPORT NibbleStatus nibble_allocate(int32_t device, size_t bytes, void** pointer);
NIBBLE_EXPORT NibbleStatus nibble_free(int32_t device, void* pointer);

NIBBLE_EXPORT NibbleStatus nibble_stream_create(int32_t device, void** stream);
NIBBLE_EXPORT NibbleStatus nibble_stream_synchronize(NibbleQueue queue);
// Enqueues a copy; either side may be host memory, which must stay valid until the stream is synchronized.
NIBBLE_EXPORT NibbleStatus nibble_copy(NibbleQueue queue, void* to, const void* from, size_t bytes);

// ---- Weights ----
//
// This is CUDA's layout; Intel's is at the end of this file.
// Channels are padded to a multiple of 16 and the depth to a multiple of 64. Padding must decode to zero.
// With a gate, channels alternate gate, up. T is the kernel's 16-bit type.
//
// Unquantized `values` are T[expert][channel][depth].
//
// Quantized `values` are [expert][strip][atom][part][lane][4 words of 32 bits]. A strip is 16 channels, an atom is 64
// of its depth, and an atom has one 512-byte part at 4 bits and two at 8. The words are the A fragments that mma.sync
// and wgmma share. In step s (0..3) of an atom, lane 4g + t holds channels c = 2g and d = 2g + 1 at depths
// k = 16s + 2t plus 0, 1, 8 and 9. From the lowest bits up:
//   4 bits, word s:                      c[k] d[k] c[k+8] d[k+8] c[k+1] d[k+1] c[k+9] d[k+9]
//   8 bits, part s / 2, word 2(s % 2):   c[k] c[k+1] d[k] d[k+1]; the next word holds the same at k + 8
// FP4 (E2M1) codes are in the same halves of the same words as 4-bit ones. Within a half, the sign and the three bits
// of the magnitude of each code are at:
//              first      second     third      fourth
//   f16:       15, 9-11   7, 1-3     8, 12-14   0, 4-6
//   bf16:      15, 6-8    12, 3-5    13, 9-11   14, 0-2
typedef struct NibbleWeights {
  const void* values;
  const void* scales;    // T[expert][strip][group][16]; the weight, (code - zero) * scale, must be finite in T
  const uint8_t* zeros;  // [expert][strip][group][16], or null for 2^(bits - 1)
  // [expert][channel], or null for 1. The sums are multiplied by them. A power of two in each lets scales, or f32
  // weights, of any magnitude be stored in T. FP4's global scale, and a constant fused into the GEMM, are in them too.
  const float* multipliers;
  const float* biases;  // [expert][channel], or null
  int32_t experts;
  int32_t channels;     // padded
  int32_t depth;        // padded
  int32_t group_shift;  // depth k is in group k >> group_shift; from 4 to 30
  int32_t groups;       // ((depth - 1) >> group_shift) + 1
  // Whether each weight has one more factor: T's smallest subnormal, times 16 in the odd channels of 4-bit weights.
  // That is what the code's bits mean where they lie, read as a T, so one multiply-add unpacks them; the scales are
  // raised to the top of T's range to make up for it. Only without zero points, and for groups of 32 or more.
  // FP4 weights are always prescaled, in groups of any length, and their factor is T's smallest normal number.
  int32_t prescaled;
} NibbleWeights;

// ---- Launches ----

// Copies rows into the form that a GEMM reads: 16-bit, aligned, and zero from `width` to `output_stride`.
// f32 becomes f16, each row divided by the power of two that is written to `row_scales`.
//
// With `quantize`, for Intel's w4a8_* kernels, every type becomes int8 instead. Each group of NIBBLE_INT8_GROUP
// elements is divided by its largest magnitude over 127, which is written to row_scales[row][group] (NaN if the group
// is not finite).
#define NIBBLE_INT8_GROUP 128
typedef struct NibbleStage {
  const void* input;  // aligned to its element
  void* output;
  float* row_scales;  // for f32, or with `quantize`
  int32_t input_type;
  int32_t rows;
  int32_t width;
  int32_t input_stride;   // in elements, as every stride
  int32_t output_stride;  // a multiple of 8; with `quantize`, of NIBBLE_INT8_GROUP
  int32_t quantize;
  const int32_t* gather;  // Intel only: the input row of each output row, or null
} NibbleStage;

// Consecutive sorted rows of one expert, at most a GEMM tile's worth. An unused slot has no rows.
typedef struct NibbleTile {
  int32_t expert;
  int32_t first_row;
  int32_t rows;
  int32_t reserved;
} NibbleTile;

enum { NIBBLE_ROUTE_SOFTMAX = 0, NIBBLE_ROUTE_GIVEN = 1, NIBBLE_ROUTE_SPARSE_MIXER = 2, NIBBLE_ROUTE_SIGMOID = 3 };

// How each token chooses and weighs its experts, as `Routing` in src/problem.rs. A route is token * top_k + rank.
// A NaN logit ranks as -infinity, and makes all of its token's weights NaN.
//
// The last `shared` of the `top_k` ranks are not chosen. They go to the experts that follow those with logits, and each
// weighs `shared_weight`, times the sigmoid of the token's shared logit if there is one.
typedef struct NibbleChoice {
  const void* logits;         // [tokens][experts], aligned to its element
  const void* given_weights;  // the same, for NIBBLE_ROUTE_GIVEN
  const float* score_biases;  // [experts], constant, for NIBBLE_ROUTE_SIGMOID
  const void* shared_logits;  // [tokens], aligned to its element; or null
  int32_t type;               // the graph's
  int32_t tokens;
  int32_t experts;
  int32_t top_k;
  int32_t mode;
  int32_t normalize;
  int32_t shared;
  float shared_weight;
} NibbleChoice;

// Up to these sizes a layer needs no nibble_route, if it runs on quant_* kernels whose tiles have at least `tokens`
// rows and at most NIBBLE_SELF_ROUTED_TOKENS. The GEMMs and the combine then read the logits themselves, and each
// route's row is its own number.
#define NIBBLE_SELF_ROUTED_TOKENS 16
#define NIBBLE_SELF_ROUTED_EXPERTS 128
// Only a lone token may have NIBBLE_ROUTE_SIGMOID, shared experts, or up to so many others.
#define NIBBLE_LONE_TOKEN_EXPERTS 1024

// Makes the choice, then sorts the routes by expert into rows.
typedef struct NibbleRoute {
  NibbleChoice choice;
  float* weights;              // out, [route]
  int32_t* experts_of_routes;  // out, [route]
  int32_t* rows_of_routes;     // out, [route]
  int32_t* tokens_of_rows;     // out, [row]
  NibbleTile* tiles;           // out, [tile_slots]
  int32_t tile_rows;
  int32_t tile_slots;  // min(routes, routes / tile_rows + experts + shared)
  // Whether an expert's rows are shared evenly among its tiles, in multiples of 16 (which tile_rows then is).
  // Otherwise all but its last tile are full.
  int32_t even_tiles;
} NibbleRoute;

enum { NIBBLE_IDENTITY = 0, NIBBLE_RELU = 1, NIBBLE_RELU2 = 2, NIBBLE_SILU = 3, NIBBLE_GELU = 4 };

// As `Activation` in src/problem.rs.
typedef struct NibbleActivation {
  int32_t function;
  int32_t gated;
  float alpha;
  float gate_limit;
  float activated_limit;
  float up_limit;
  float beta;
} NibbleActivation;

// output[row] = activation(input[i] * weights^T * row_scales[i] * multipliers + biases), with i = gather[row].
// A w4a8_* kernel reads the input and row_scales that nibble_stage quantized, and takes groups of 32 or more.
typedef struct NibbleGemm {
  NibbleWeights weights;
  NibbleChoice choice;      // if self-routed; otherwise its logits are null
  const void* input;        // T
  const int32_t* gather;    // or null for i = row
  const float* row_scales;  // or null for 1
  const NibbleTile* tiles;  // null if self-routed, or for one expert, whose `rows` are cut into tiles in order
  void* output;             // aligned to its element
  NibbleActivation activation;
  int32_t rows;
  int32_t tile_slots;       // as NibbleRoute's; min(routes, weights.experts) if self-routed; 0 for one expert
  int32_t max_tile_rows;    // no tile has more; from 1 to the kernel's tile rows
  int32_t input_per_token;  // if self-routed: whether i = row / top_k
  // Whether the routing's inputs and outputs are older than the previous launch, so that weights can load while that
  // one ends.
  int32_t tiles_ready;
  int32_t input_stride;  // a multiple of 8; depths from here to the padded depth read as zero
  int32_t output_type;   // NIBBLE_F32 or T
  // Elements written per row: the real channels (halved by a gate), or those rounded up to 8 with the padding's.
  int32_t output_stride;
} NibbleGemm;

// output[token] = sum over ranks, in order and in f32, of weights[route] * input[rows_of_routes[route]].
// The routing's inputs and outputs are older than the previous launch.
typedef struct NibbleCombine {
  NibbleChoice choice;
  const float* input;
  const float* weights;           // null if self-routed
  const int32_t* rows_of_routes;  // null if self-routed
  void* output;                   // [tokens][width] of the choice's type, aligned to its element
  int32_t width;
  int32_t input_stride;  // a multiple of 8
} NibbleCombine;

// Looks up a GEMM kernel by the name that the variant list gives it. Those that need sm_90a exist only if that
// architecture was built.
NIBBLE_EXPORT NibbleStatus nibble_find_kernel(const char* name, int32_t* kernel);

// None of these waits for the device or allocates, so a stream that is being captured may be given. Rows and tokens
// are at least 1, and rows at most 2^20.
NIBBLE_EXPORT NibbleStatus nibble_stage(NibbleQueue queue, const NibbleStage* stage);
NIBBLE_EXPORT NibbleStatus nibble_route(NibbleQueue queue, const NibbleRoute* route);
NIBBLE_EXPORT NibbleStatus nibble_gemm(NibbleQueue queue, int32_t kernel, const NibbleGemm* gemm);
NIBBLE_EXPORT NibbleStatus nibble_combine(NibbleQueue queue, const NibbleCombine* combine);

// ---- Where Intel's library differs ----
//
// Channels are padded to a multiple of 64. With a gate, even strips hold gates and odd strips their ups. T is f16 for
// quantized weights, which are never prescaled.
//
// All `values` are [expert][strip][line][16 channels][word of 32 bits], which is the B operand of DPAS. A word holds
// p = 2, 4 or 8 consecutive depths of its channel: from the lowest bits up, the p / 2 even ones, then the odd ones.
// 4-bit codes are stored less 8, in two's complement. In `scales` and `zeros`, channel c of a strip is at
// 2 * (c % 8) + c / 8.
//
// A GEMM neither gathers nor routes. Its input is a 2D block surface: aligned to 64 bytes, with rows of 64 to 2^24
// bytes. nibble_stage turns every type into scaled f16 if it is given `row_scales`. When it quantizes, it orders each 8
// elements as a word of 4-bit codes does. Tiles are never even. `output_type` may be any of the three.
// There are no shared experts and no NIBBLE_ROUTE_SIGMOID, which only a region's fusions make.

#ifdef __cplusplus
}
#endif

#endif  // NIBBLE_KERNELS_H_
