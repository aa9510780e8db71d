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
} NibbleMlp;

// The first MLP has the experts of `choice`, and its output is their weighted sum. The second has one expert, or a null
// input. It has nothing to do with the first, and shares the launches to save its own.
typedef struct NibbleToken {
  NibbleChoice choice;  // of one token, in f16 or bf16, and of at most NIBBLE_LONE_TOKEN_EXPERTS
  NibbleMlp mlps[2];
  float* parts;   // scratch: [slice][width], for every slice of every rank and then of the second MLP
  int32_t width;  // a multiple of 64
  int32_t bits;   // 4 or 8, in all weights
} NibbleToken;

// It needs the shared memory of an sm_90.
NIBBLE_EXPORT NibbleStatus nibble_token(NibbleQueue queue, const NibbleToken* token);

#ifdef __cplusplus
}
#endif

#endif  // NIBBLE_TOKEN_H_
