// Norms and routers. The rules of nibble_decoder.h hold.
#ifndef NIBBLE_NORM_H_
#define NIBBLE_NORM_H_

#include "nibble_kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

// Takes a row x to x * factor or, with a gain, to x / sqrt(mean(x^2) + epsilon) * gain * factor.
typedef struct NibbleScaling {
  const void* gain;  // [width], or null
  float epsilon;
  float factor;
} NibbleScaling;

typedef struct NibbleTerm {
  const void* values;  // or null for zeros
  int64_t rows;        // row r reads r % rows
  int64_t stride;
  NibbleScaling scaling;
} NibbleTerm;

#define NIBBLE_NORM_OUTPUTS 3
#define NIBBLE_NORM_PROJECTIONS 2

// By rows, with each term scaled, and nothing rounded before its use:
//   sum = terms[0] + terms[1] + bias or, with a third term, inner(terms[0] + terms[1]) + terms[2] + bias
//   outputs[i] = sum / sqrt(mean(sum^2) + epsilon) * gains[i]
//   projections, side by side = outputs[0] * weights^T + biases
typedef struct NibbleNorm {
  NibbleTerm terms[3];  // the third has no gain
  NibbleScaling inner;  // has a gain just if there is a third term
  const void* bias;     // [width], or null
  void* sum;            // or null
  // Only the first must be there.
  const void* gains[NIBBLE_NORM_OUTPUTS];
  void* outputs[NIBBLE_NORM_OUTPUTS];
  // [channel][width rounded up to 8], padded with zeros; or null. Both arrays are constant, and aligned to 16 bytes.
  const void* weights;
  const float* biases;                         // [channel]
  void* projections[NIBBLE_NORM_PROJECTIONS];  // [rows][channels[i]]
  int32_t channels[NIBBLE_NORM_PROJECTIONS];   // 0 for one that is not there
  int64_t rows;
  int32_t width;
  int32_t type;  // of every array but the weights and their biases
  int32_t weight_type;
  float epsilon;
  int32_t precedes_layer;  // whether the next launch is a layer's first, which reads only its weights early
  // Whether a GPU makes the projections in a second launch, from outputs[0] as it was rounded, and in TF32. Its rows
  // are then aligned to 16 bytes, and the width is a multiple of 8.
  int32_t projects_apart;
} NibbleNorm;

// An expert's score is sigmoid(logit) + bias, and a group's is the sum of its `group_top_k` best. A row chooses the
// `top_k` best experts of its `top_groups` best groups, and ties go to the lower index. Those get
// log(max(sigmoid(logit), 1e-20)), and the others `sentinel`. A NaN score makes the whole row NaN.
typedef struct NibbleGroupRouter {
  const void* logits;   // [rows][experts]
  const float* biases;  // [experts]
  void* output;         // [rows][experts]
  int64_t rows;
  int32_t type;
  int32_t experts;  // at most 4,096
  int32_t groups;   // of consecutive experts; it divides them
  int32_t group_top_k;
  int32_t top_groups;
  int32_t top_k;  // those groups have as many
  float sentinel;
} NibbleGroupRouter;

NIBBLE_EXPORT NibbleStatus nibble_norm(NibbleQueue queue, const NibbleNorm* norm);
NIBBLE_EXPORT NibbleStatus nibble_group_router(NibbleQueue queue, const NibbleGroupRouter* router);

#ifdef __cplusplus
}
#endif

#endif  // NIBBLE_NORM_H_
