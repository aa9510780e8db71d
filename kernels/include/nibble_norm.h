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

NIBBLE_EXPORT NibbleStatus nibble_norm(NibbleQueue queue, const NibbleNorm* norm);

#ifdef __cplusplus
}
#endif

#endif  // NIBBLE_NORM_H_
