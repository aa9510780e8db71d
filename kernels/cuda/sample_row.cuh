// Reads one ask's logits, and turns them into scores.
#pragma once

#include "sample_tally.cuh"

namespace nibble::sampling {

__device__ __forceinline__ bool is_within(int index, int count) { return index >= 0 && index < count; }

// The asks are older than the sampler's first launch.
__device__ __forceinline__ NibbleAsk read_ask(const NibbleAsk* from) {
  const NibbleSettings& s = from->settings;
  return {{load_early(&s.temperature),
           load_early(&s.top_k),
           load_early(&s.top_p),
           load_early(&s.min_p),
           load_early(&s.repetition_penalty),
           load_early(&s.presence_penalty),
           load_early(&s.frequency_penalty),
           load_early(&s.alternatives),
           load_early(&s.adjustments),
           {load_early(&s.seed[0]), load_early(&s.seed[1])}},
          load_early(&from->row),
          load_early(&from->position),
          load_early(&from->destination),
          load_early(&from->given),
          load_early(&from->mask)};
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
    const bool is_whole = is_whole_chunk(tokens);
    if (is_whole && reinterpret_cast<uintptr_t>(logits_) % 16 == 0) {
      Vec fetched[kVecs];
#pragma unroll
      for (int vec = 0; vec < kVecs; ++vec) fetched[vec] = fetch_aligned(logits_, kType, tokens.token(vec));
#pragma unroll
      for (int vec = 0; vec < kVecs; ++vec) widen(fetched[vec], kType, tokens.values[vec]);
    } else {
      tokens.each([&](float& value, int token) { value = logit(min(token, vocabulary_ - 1)); });
    }
    tokens.each([&](float value, int) { flaw = fmaf(value, 0.0f, flaw); });
    if (!is_whole) tokens.each([&](float& value, int token) { value = token < vocabulary_ ? value : -INFINITY; });
    return tokens;
  }

  // Makes scores of logits. `flaw` is as above.
  __device__ __forceinline__ void score(Tokens& tokens, float& flaw) const {
    if (adjustments_) {
      adjust(tokens);
      tokens.each([&](float value, int token) { flaw = token < vocabulary_ ? fmaf(value, 0.0f, flaw) : flaw; });
    }
    if (!mask_) return;
    uint32_t allowed[kVecs];
#pragma unroll
    for (int vec = 0; vec < kVecs; ++vec)
      allowed[vec] = load(mask_ + min(tokens.token(vec), vocabulary_ - 1) / kVecSize);
#pragma unroll
    for (int vec = 0; vec < kVecs; ++vec) {
#pragma unroll
      for (int i = 0; i < kVecSize; ++i)
        tokens.values[vec][i] = allowed[vec] >> i & 1 ? tokens.values[vec][i] : -INFINITY;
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
  __device__ __forceinline__ bool is_whole_chunk(const Tokens& tokens) const {
    return tokens.first / NIBBLE_SAMPLE_CHUNK < vocabulary_ / NIBBLE_SAMPLE_CHUNK;
  }

  __device__ __forceinline__ void adjust(Tokens& tokens) const {
    const bool is_snug = is_whole_chunk(tokens) && reinterpret_cast<uintptr_t>(adjustments_) % 16 == 0;
#pragma unroll
    for (int vec = 0; vec < kVecs; ++vec) {
      const int first = tokens.token(vec);
      Vec halves[2];
      if (is_snug) {
        halves[0] = fetch_aligned(adjustments_, NIBBLE_F32, 2 * first);
        halves[1] = fetch_aligned(adjustments_, NIBBLE_F32, 2 * first + kVecSize);
      } else {
#pragma unroll
        for (int i = 0; i < 2 * kVecSize; ++i) {
          const int word = 2 * min(first + i / 2, vocabulary_ - 1) + i % 2;
          halves[i / kVecSize].words[i % kVecSize] = fetch_one(adjustments_, NIBBLE_F32, word);
        }
      }
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) {
        const uint32_t* const words = halves[i / 4].words + i % 4 * 2;
        const float score = adjusted(tokens.values[vec][i], __uint_as_float(words[0]), words[1]);
        tokens.values[vec][i] = first + i < vocabulary_ ? score : -INFINITY;
      }
    }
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
