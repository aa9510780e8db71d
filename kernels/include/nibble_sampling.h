// Draws tokens from logits. The rules of nibble_decoder.h hold, but the tokens and the adjustments change in place.
#ifndef NIBBLE_SAMPLING_H_
#define NIBBLE_SAMPLING_H_

#include "nibble_kernels.h"

#ifdef __cplusplus
extern "C" {
#endif

#define NIBBLE_TOKEN_BITS 22
#define NIBBLE_MAX_ALTERNATIVES 20
// The logits that a GPU summarizes together, and the scratch for them.
#define NIBBLE_SAMPLE_CHUNK 1024
#define NIBBLE_SUMMARY_BYTES 32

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
  int32_t adjustments;   // a row of them, or -1 for no bias and no penalty. No two draws of a launch share one
  uint32_t seed[2];
} NibbleSettings;

typedef struct NibbleAdjustment {
  float bias;
  int32_t occurrences;  // 1 if it is in the prompt, plus 2 for each time that it was drawn
} NibbleAdjustment;

// An index outside its array is like -1.
typedef struct NibbleAsk {
  NibbleSettings settings;
  int32_t row;          // of the logits; -1 gives no token
  int32_t position;     // with the seed, it decides the race
  int32_t destination;  // the element of `tokens` that gets the token, or -1
  int32_t given;        // a token to report, which no adjustment or mask applies to; or -1 to draw one
  int32_t mask;         // a row of the masks, or -1 to allow every token
} NibbleAsk;

// Log-probabilities are those of the plain logits.
typedef struct NibbleDraw {
  // -1 if a logit or a score is not finite, the mask allows nothing, or the given token does not exist. Then nothing
  // else is written, anywhere.
  int32_t token;
  float logprob;
  int32_t alternatives[NIBBLE_MAX_ALTERNATIVES];  // the best first; as many as were asked for and exist
  float logprobs[NIBBLE_MAX_ALTERNATIVES];
} NibbleDraw;

// Each token that stays runs a race, in a time that is exponentially distributed at the rate of its weight, and the
// first to finish is drawn. Its time is -log(1 - u) / weight, where u = (mix(mix(token ^ a) + b) + 0.5) / 2^32,
// a = mix(seed[0] + mix(position ^ mix(seed[1]))), b = mix(seed[1] + mix(a ^ position)), and mix is "lowbias32" of the
// Hash Prospector. So a seed draws the same token on every device, unless rounding decides the race.
typedef struct NibbleSample {
  const void* logits;  // [rows][vocabulary]
  // The next five are aligned to 4 bytes, and may hold any bits.
  const NibbleAsk* asks;          // [count]
  const uint8_t* masks;           // [mask_rows][4 * ceil(vocabulary / 32)]: a bit for each allowed token, lowest first
  NibbleAdjustment* adjustments;  // [adjustment_rows][vocabulary]
  int32_t* tokens;                // [destinations]
  NibbleDraw* draws;              // [count]
  void* summaries;                // scratch: [count][ceil(vocabulary / NIBBLE_SAMPLE_CHUNK)], aligned to 16 bytes
  int32_t count;
  int32_t rows;
  int32_t mask_rows;
  int32_t adjustment_rows;
  int32_t destinations;
  int32_t vocabulary;  // at most 2^NIBBLE_TOKEN_BITS
  int32_t type;
} NibbleSample;

NIBBLE_EXPORT NibbleStatus nibble_sample(NibbleQueue queue, const NibbleSample* sample);

#ifdef __cplusplus
}
#endif

#endif  // NIBBLE_SAMPLING_H_
