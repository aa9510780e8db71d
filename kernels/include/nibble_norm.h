// Norms and routers. The rules of nibble_decoder.h hold.
#ifndef NIBBLE_NORM_H_
#define NIBBLE_NORM_H_

#include "nibble_kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

// sum = input * input_scale + skip * skip_scale + bias; output = sum / sqrt(mean(sum^2) + epsilon) * gain, by rows.
// With a router, logits = output * weights^T + biases. Neither the sum nor the output is rounded before its use.
typedef struct NibbleNorm {
  const void* input;  // [rows][width]
  const void* skip;   // [skip_rows][width], of which row r reads r % skip_rows; or null
  const void* bias;   // [width], or null
  const void* gain;   // [width]
  void* output;
  void* sum;            // or null
  const float* router;  // weights [experts][width], then biases [experts]; or null
  void* logits;         // [rows][experts], with a router
  int64_t rows;
  int64_t skip_rows;
  int32_t width;
  int32_t type;  // of every array but the router
  float input_scale;
  float skip_scale;
  float epsilon;
  int32_t experts;         // 0 without a router
  int32_t precedes_layer;  // whether the next launch is a layer's first, which reads only its weights early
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
