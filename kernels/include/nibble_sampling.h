// Draws tokens from logits. The rules of nibble_decoder.h hold, but the cursors and the adjustments change in place.
#ifndef NIBBLE_SAMPLING_H_
#define NIBBLE_SAMPLING_H_

#include "nibble_kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

#define NIBBLE_TOKEN_BITS 22
#define NIBBLE_MAX_ALTERNATIVES 20
// The logits that a GPU summarizes together, and the scratch for them.
#define NIBBLE_SAMPLE_CHUNK 256
#define NIBBLE_SUMMARY_BYTES 80

// A token's score is its logit, plus its bias, with the penalties. Its weight is exp((score - best) / temperature).
// Tokens rank by score, and equal ones by the lower number. The three limits each keep the first few, and the best
// always stays.
typedef struct NibbleSettings {
  float temperature;  // 0 takes the best
  int32_t top_k;      // 0 for no limit
  float top_p;        // a token stays if those before it have less than this share of the top k's weight
  float min_p;        // the least weight
  // The first divides a positive score and multiplies a negative one, if the token has occurred. The others are
  // subtracted if it was drawn: once, and for each time.
  float repetition_penalty;
  float presence_penalty;
  float frequency_penalty;
  int32_t alternatives;  // how many of the largest logits to report
  int32_t given;         // a token to report in place of a drawn one, or -1
  uint32_t seed[2];
} NibbleSettings;

typedef struct NibbleAdjustment {
  float bias;
  int32_t occurrences;  // 1 if it is in the prompt, plus 2 for each time that it was drawn
} NibbleAdjustment;

// Where a sequence stands. A decoder reads these as its inputs, so that no step passes through the host.
typedef struct NibbleCursor {
  int32_t token;          // becomes the one that was drawn
  int32_t last_position;  // this and the next go up by 1
  int32_t length;
} NibbleCursor;

// Log-probabilities are those of the plain logits.
typedef struct NibbleDraw {
  int32_t token;  // -1 if a logit or a score is not finite; then nothing else is written, anywhere
  float logprob;
  int32_t alternatives[NIBBLE_MAX_ALTERNATIVES];  // the best first; as many as were asked for and exist
  float logprobs[NIBBLE_MAX_ALTERNATIVES];
} NibbleDraw;

// Each token that stays runs a race, in a time that is exponentially distributed at the rate of its weight, and the
// first to finish is drawn. Its time is -log(1 - u) / weight, where u = (mix(mix(token ^ a) + b) + 0.5) / 2^32,
// a = mix(seed[0] + mix(length ^ mix(seed[1]))), b = mix(seed[1] + mix(a ^ length)), and mix is "lowbias32" of the
// Hash Prospector. So a seed draws the same token on every device, unless rounding decides the race.
typedef struct NibbleSample {
  const void* logits;  // [rows][vocabulary]
  // The next four are [rows], and aligned to 4 bytes. They may hold any bits.
  const NibbleSettings* settings;
  NibbleCursor* cursors;
  NibbleAdjustment* adjustments;  // [rows][vocabulary]; or null for no bias and no penalty
  NibbleDraw* draws;
  void* summaries;  // scratch: [rows][ceil(vocabulary / NIBBLE_SAMPLE_CHUNK)], aligned to 16 bytes
  int32_t rows;
  int32_t vocabulary;  // at most 2^NIBBLE_TOKEN_BITS
  int32_t type;
} NibbleSample;

NIBBLE_EXPORT NibbleStatus nibble_sample(NibbleQueue queue, const NibbleSample* sample);

#ifdef __cplusplus
}
#endif

#endif  // NIBBLE_SAMPLING_H_
