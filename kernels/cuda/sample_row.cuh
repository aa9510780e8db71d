// Reads one ask's logits, and turns them into scores.
#pragma once

#include "sample_tally.cuh"

namespace nibble::sampling {

__device__ __forceinline__ bool is_within(int index, int count) { return index >= 0 && index < count; }

__device__ __forceinline__ NibbleAsk read_ask(const NibbleAsk* from) {
  const NibbleSettings& s = from->settings;
  return {{load(&s.temperature),
           load(&s.top_k),
           load(&s.top_p),
           load(&s.min_p),
           load(&s.repetition_penalty),
           load(&s.presence_penalty),
           load(&s.frequency_penalty),
           load(&s.alternatives),
           load(&s.adjustments),
           {load(&s.seed[0]), load(&s.seed[1])}},
          load(&from->row),
          load(&from->position),
          load(&from->destination),
          load(&from->given),
          load(&from->mask)};
}

template <int kType>
class Row {
 public:
  __device__ __forceinline__ Row(const NibbleSample& sample, int index)
      : ask(read_ask(sample.asks + index)), vocabulary_(sample.vocabulary) {
    const int64_t width = vocabulary_;
    const int adjusted = ask.settings.adjustments;
    if (is_within(ask.row, sample.rows))
      logits_ = static_cast<const char*>(sample.logits) + ask.row * width * bytes_of(kType);
    if (ask.given >= 0) return;
    if (is_within(adjusted, sample.adjustment_rows)) adjustments_ = sample.adjustments + adjusted * width;
    if (is_within(ask.mask, sample.mask_rows)) mask_ = sample.masks + ask.mask * ceil_div(width, 32) * 4;
  }

  __device__ __forceinline__ bool exists() const { return logits_ != nullptr; }
  __device__ __forceinline__ bool is_plain() const { return !adjustments_ && !mask_; }
  __device__ __forceinline__ float logit(int token) const { return load_float(logits_, kType, token); }

  // Of a token that is allowed.
  __device__ __forceinline__ Bar place_of(int token) const {
    if (!adjustments_) return {logit(token), token};
    return {adjusted(logit(token), load(&adjustments_[token].bias), load(&adjustments_[token].occurrences)), token};
  }

  // `flaw` becomes NaN if any is not finite.
  __device__ __forceinline__ Tokens logits(int chunk, float& flaw) const {
    Tokens tokens;
    tokens.first = chunk * NIBBLE_SAMPLE_CHUNK + threadIdx.x % 32 * kVecSize;
    const bool is_whole = (chunk + 1) * NIBBLE_SAMPLE_CHUNK <= vocabulary_;
    Vec fetched[kVecs];
#pragma unroll
    for (int vec = 0; vec < kVecs; ++vec)
      fetched[vec] = fetch(logits_, kType, tokens.token(vec), count_of(tokens, vec));
#pragma unroll
    for (int vec = 0; vec < kVecs; ++vec) widen(fetched[vec], kType, tokens.values[vec]);
    tokens.each([&](float logit, int) { flaw = fmaf(logit, 0.0f, flaw); });
    if (!is_whole) tokens.each([&](float& logit, int token) { logit = token < vocabulary_ ? logit : -INFINITY; });
    return tokens;
  }

  // Makes scores of logits. `flaw` is as above.
  __device__ __forceinline__ void score(Tokens& tokens, float& flaw) const {
#pragma unroll
    for (int vec = 0; vec < kVecs; ++vec) {
      const int first = tokens.token(vec), count = count_of(tokens, vec);
      if (count <= 0) continue;
      const uint32_t allowed = mask_ ? load(mask_ + first / kVecSize) : 0xff;
      float (&values)[kVecSize] = tokens.values[vec];
      if (adjustments_) {
        const Vec halves[] = {fetch(adjustments_, NIBBLE_F32, 2 * first, vec_count(2 * count)),
                              fetch(adjustments_, NIBBLE_F32, 2 * first + kVecSize, 2 * count - kVecSize)};
#pragma unroll
        for (int i = 0; i < kVecSize; ++i) {
          const uint32_t* const words = halves[i / 4].words + i % 4 * 2;
          values[i] = adjusted(values[i], __uint_as_float(words[0]), words[1]);
          if (i < count) flaw = fmaf(values[i], 0.0f, flaw);
        }
      }
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) values[i] = i < count && allowed >> i & 1 ? values[i] : -INFINITY;
    }
  }

  __device__ __forceinline__ Tokens scores(int chunk) const {
    float unused = 0;
    Tokens tokens = logits(chunk, unused);
    if (!is_plain()) score(tokens, unused);
    return tokens;
  }

  __device__ __forceinline__ void count_drawn(int token) const {
    if (!adjustments_) return;
    int32_t* const occurrences = &adjustments_[token].occurrences;
    store(occurrences, static_cast<int32_t>(load(occurrences) + 2u));
  }

  const NibbleAsk ask;

 private:
  __device__ __forceinline__ int count_of(const Tokens& tokens, int vec) const {
    return min(vocabulary_ - tokens.token(vec), kVecSize);
  }

  // The fused form is spelled out, since a score must have the same bits wherever it is computed.
  __device__ __forceinline__ float adjusted(float logit, float bias, int occurrences) const {
    const NibbleSettings& settings = ask.settings;
    float score = logit + bias;
    if (occurrences == 0) return score;
    score = score < 0 ? fmaf(score, settings.repetition_penalty, 0.0f) : score / settings.repetition_penalty;
    return occurrences > 1 ? fmaf(-settings.frequency_penalty, static_cast<float>(occurrences / 2),
                                  score - settings.presence_penalty)
                           : score;
  }

  const int vocabulary_;
  const char* logits_ = nullptr;
  NibbleAdjustment* adjustments_ = nullptr;
  const uint8_t* mask_ = nullptr;
};

}  // namespace nibble::sampling
