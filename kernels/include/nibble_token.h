// One token's mixture of experts, in two launches. Only the CUDA library has it; the rules of nibble_kernels.h hold.
#ifndef NIBBLE_TOKEN_H_
#define NIBBLE_TOKEN_H_

#include "nibble_kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

// The values between FC1 and FC2 that one block takes.
#define NIBBLE_SLICE 64
#define NIBBLE_TOKEN_MAX_WIDTH 8192

// FC2(activation(FC1(input))), with the activation rounded to the token's type. The weights are integers, and have no
// padding. Their groups are 32 or longer, and FC2's divide its depth.
typedef struct NibbleMlp {
  NibbleWeights fc1;
  NibbleWeights fc2;
  NibbleActivation activation;
  const void* input;  // [width]
  void* output;       // [width], aligned to its element
  int32_t bits;       // 4 or 8, in both layers
} NibbleMlp;

// The first MLP has the experts of `choice`, and its output is their weighted sum. The second has one expert, or a null
// input, and at least the first's bits. It shares the launches to save its own. If its output is null, its result is
// added to the first's, times the sigmoid of its logit if there is one.
typedef struct NibbleToken {
  NibbleChoice choice;  // of one token, in f16 or bf16, and of at most NIBBLE_LONE_TOKEN_EXPERTS
  NibbleMlp mlps[2];
  const void* second_logit;  // one element; or null
  float* parts;              // scratch: [slice][width], for every slice of every rank and then of the second MLP
  int32_t width;             // a multiple of 64
} NibbleToken;

// It needs the shared memory of an sm_90.
NIBBLE_EXPORT NibbleStatus nibble_lone_token(NibbleQueue queue, const NibbleToken* token);

#ifdef __cplusplus
}
#endif

#endif  // NIBBLE_TOKEN_H_
