// Layers that carry a state of fixed size from token to token. The rules of nibble_decoder.h hold, with two exceptions:
// a present state may be its past's own array, and a launch with no tokens carries the state over.
#ifndef NIBBLE_RECURRENT_H_
#define NIBBLE_RECURRENT_H_

#include "nibble_kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

#define NIBBLE_MAX_TAPS 4
#define NIBBLE_MAX_KEY_SIZE 128
// The tokens of a chunk, and the floats that a GPU records for one head's.
#define NIBBLE_CHUNK_TOKENS 32
#define NIBBLE_CHUNK_FLOATS 1408
#define NIBBLE_COUNTERS_PER_KEY_HEAD 8

// A row for each token of each sequence.
typedef struct NibbleByToken {
  const void* data;  // null for an array that is absent
  int64_t stride;    // in elements
} NibbleByToken;

// Without `cumulative`, each of a launch's sequences has `tokens`, and the state of its own index. With it, they lie
// one after another among `tokens`, and the rest are padding, whose output is zero.
//
// No slot that a sequence writes is used by another. On a GPU, wrong integers give wrong results and no stray access.
typedef struct NibblePacking {
  const int32_t* cumulative;  // [batch + 1]: where each sequence starts, and the last one ends
  const int32_t* states;  // [batch][2]: the slot to read, or -1 for zeros, and that to write, or -1; null for its own
  int32_t slots;          // these take the place of the batch in the past and the present
  int32_t is_decode;      // no sequence has more than one token
  int32_t is_older;       // whether the previous launch writes neither array
} NibblePacking;

// output[t] = activation(bias + sum over j of weights[j] * x[t - (taps - 1) + j]) * gate[t], for each channel.
// x is input * factor, and `past` before the first token. `present` gets its last taps - 1 values.
typedef struct NibbleConvolution {
  NibblePacking packing;
  NibbleByToken input;   // unless channels are last, dense [batch][channels][tokens], as the output then is
  NibbleByToken factor;  // optional, and only if channels are last
  NibbleByToken gate;    // likewise
  const float* table;    // [NIBBLE_MAX_TAPS + 1][channels]: unused rows, then the weights, then the bias
  const void* past;      // [batch][taps - 1][channels] or [batch][channels][taps - 1]; null for zeros
  void* present;         // or null
  void* output;
  int32_t type;  // of every array but the table
  int32_t batch;
  int32_t tokens;
  int32_t channels;
  int32_t taps;
  int32_t channels_last;
  int32_t state_channels_last;
  int32_t silu;
} NibbleConvolution;

// output = input / sqrt(mean(input^2) + epsilon) * gain * silu(gate), over each run of `width` in a row.
typedef struct NibbleGatedNorm {
  const void* input;  // [rows][groups][width], as the output
  NibbleByToken gate;
  const void* gain;  // [width]; if null, the input is only gated
  void* output;
  int64_t rows;
  int32_t groups;
  int32_t width;
  int32_t type;
  int32_t sigmoid;  // in place of silu
  float epsilon;
} NibbleGatedNorm;

// decay = scales * softplus(decay_input + biases), and rate = sigmoid(rate_input).
typedef struct NibbleDecayGate {
  const void* decay_input;  // [rows][heads], as the outputs
  const void* rate_input;   // null if `rate` is
  const float* biases;      // [heads]
  const float* scales;
  void* decay;
  void* rate;
  int64_t rows;
  int32_t heads;
  int32_t type;
} NibbleDecayGate;

// The logarithm of a decay, from its input x: x, scale * softplus(x + bias), or -exp(scale) * softplus(x + bias).
enum { NIBBLE_DECAY_GIVEN = 0, NIBBLE_DECAY_SCALED = 1, NIBBLE_DECAY_LOG_SCALED = 2 };
// A rate, from its input x: x, sigmoid(x), or softplus(x + bias).
enum { NIBBLE_RATE_GIVEN = 0, NIBBLE_RATE_SIGMOID = 1, NIBBLE_RATE_SOFTPLUS = 2 };

// For each head, token after token, with a state S of key_size by value_size:
//
//   S = decay * S;  S += key * (rate * (value - S^T key))^T;  output = scale * S^T query + skip * value
//
// Without `corrects`, S^T key is not subtracted. Neighbouring heads share a query, and likewise a key.
typedef struct NibbleRecurrence {
  NibblePacking packing;  // the convolution has the same
  // If it has a table, it runs first, with channels last. The query, the key and the value then lie in its output,
  // which may be left unwritten.
  NibbleConvolution convolution;
  // If it has a gate, it runs last, with a row for each token. Its input is `output`, which may be left unwritten.
  NibbleGatedNorm norm;
  NibbleByToken query;  // [query_heads][key_size]
  NibbleByToken key;    // [key_heads][key_size]
  NibbleByToken value;  // [heads][value_size], as the output
  NibbleByToken decay;  // [heads]; absent for a decay of 1
  NibbleByToken rate;   // [heads], or [1] if it is shared; absent for 1
  const float* scales;  // [heads], for a decay that is not given
  const float* biases;  // likewise
  const void* skips;    // [heads], or null. Not with `corrects`
  const void* past;     // [batch][heads][value_size][key_size], or key-major; null for zeros
  void* present;        // or null
  void* output;
  // A GPU's scratch. With records, [chunks][heads][NIBBLE_CHUNK_FLOATS], it takes the tokens by chunks, but for those
  // of packed sequences with only one. Then the output and each head of the query, the key and the value are aligned to
  // 16 bytes, and sizes are multiples of 8. Packed sequences count as `batch` chunks more than `tokens` would fill.
  float* records;
  // With counters, [batch][key_heads][NIBBLE_COUNTERS_PER_KEY_HEAD], the kernel that goes token by token also runs the
  // convolution. They are zero before and after. Then that kernel gets at most one token of a sequence, the query has
  // the key's heads, and no size is past the key's limit.
  uint32_t* counters;
  int32_t type;        // of all arrays but those below
  int32_t gate_type;   // of the decay and the rate
  int32_t state_type;  // f32 unless the state is key-major
  int32_t batch;
  int32_t tokens;
  int32_t heads;
  int32_t query_heads;
  int32_t key_heads;
  int32_t key_size;
  int32_t value_size;
  int32_t key_major;
  int32_t corrects;
  int32_t decay_form;
  int32_t rate_form;
  int32_t shares_rate;
  int32_t past_is_older;  // whether the previous launch writes only arrays that go by token
  // Unless it is 0, the query and the key are first divided by sqrt(sum of squares + epsilon), and the key is
  // multiplied by key_scale.
  float epsilon;
  float key_scale;
  float scale;
} NibbleRecurrence;

NIBBLE_EXPORT NibbleStatus nibble_convolution(NibbleQueue queue, const NibbleConvolution* convolution);
NIBBLE_EXPORT NibbleStatus nibble_gated_norm(NibbleQueue queue, const NibbleGatedNorm* norm);
NIBBLE_EXPORT NibbleStatus nibble_decay_gate(NibbleQueue queue, const NibbleDecayGate* gate);
NIBBLE_EXPORT NibbleStatus nibble_recurrence(NibbleQueue queue, const NibbleRecurrence* recurrence);

#ifdef __cplusplus
}
#endif

#endif  // NIBBLE_RECURRENT_H_
