// What a pass over some of a row's tokens finds: their number, their weight, and the winner of their race.
#pragma once

#include "decoder.cuh"
#include "vec.cuh"

namespace nibble::sampling {

static_assert(NIBBLE_SAMPLE_CHUNK == 32 * kVecSize);

// Tokens rank as their keys do. None is 0.
using Key = uint64_t;
constexpr Key kTokenMask = (Key{1} << NIBBLE_TOKEN_BITS) - 1;

__device__ __forceinline__ Key key_of(float score, int token) {
  const uint32_t bits = score == 0 ? 0 : __float_as_uint(score);
  return Key{bits >> 31 ? ~bits : bits | 1u << 31} << NIBBLE_TOKEN_BITS | (kTokenMask - token);
}

__device__ __forceinline__ uint32_t mix(uint32_t x) {
  x = (x ^ x >> 16) * 0x7feb352d;
  x = (x ^ x >> 15) * 0x846ca68b;
  return x ^ x >> 16;
}

__device__ __forceinline__ float largest_over_lanes(float value) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

struct Tally {
  float count = 0;  // exact, since there are fewer than 2^24 tokens
  float weight = 0;
  float lead = -INFINITY;  // the logarithm of the winner's speed
  int winner = INT_MAX;

  __device__ __forceinline__ void add(const Tally& other) {
    count += other.count, weight += other.weight;
    if (other.lead > lead || (other.lead == lead && other.winner < winner)) lead = other.lead, winner = other.winner;
  }

  __device__ __forceinline__ Tally over_lanes() const {
    Tally all = *this;
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) {
      const auto other = [&](float value) { return __shfl_xor_sync(kAllLanes, value, distance); };
      const int winner = __float_as_uint(other(__uint_as_float(all.winner)));
      all.add({other(all.count), other(all.weight), other(all.lead), winner});
    }
    return all;
  }
};

// A lane's share of a chunk. Past the vocabulary both values are -infinity.
struct Tokens {
  int first;
  float logits[kVecSize];
  float scores[kVecSize];
};

class Row {
 public:
  // What this reads is older than any of the sampler's launches, so the later ones need not follow first.
  __device__ __forceinline__ Row(const NibbleSample& sample, int row) : sample_(sample), row_(row) {
    const NibbleSettings* from = sample.settings + row;
    settings = {load_early(&from->temperature),
                load_early(&from->top_k),
                load_early(&from->top_p),
                load_early(&from->min_p),
                load_early(&from->repetition_penalty),
                load_early(&from->presence_penalty),
                load_early(&from->frequency_penalty),
                load_early(&from->alternatives),
                load_early(&from->given),
                {load_early(&from->seed[0]), load_early(&from->seed[1])}};
    const uint32_t length = load_early(&sample.cursors[row].length);
    salt_[0] = mix(settings.seed[0] + mix(length ^ mix(settings.seed[1])));
    salt_[1] = mix(settings.seed[1] + mix(salt_[0] ^ length));
    sharpness_ = is_greedy() ? 1.0f : fminf(1.0f / settings.temperature, 1e30f);
  }

  __device__ __forceinline__ bool is_greedy() const { return !(settings.temperature > 0); }
  __device__ __forceinline__ bool has_top_k() const {
    return settings.top_k > 0 && settings.top_k < sample_.vocabulary;
  }
  __device__ __forceinline__ bool has_limits() const {
    return !is_greedy() && (has_top_k() || settings.top_p < 1 || settings.min_p > 0);
  }
  __device__ __forceinline__ int64_t index(int token) const { return int64_t{row_} * sample_.vocabulary + token; }
  __device__ __forceinline__ float logit(int token) const {
    return load_float(sample_.logits, sample_.type, index(token));
  }

  __device__ __forceinline__ float score(int token, float logit) const {
    if (!sample_.adjustments) return logit;
    const NibbleAdjustment* adjustment = sample_.adjustments + index(token);
    const int occurrences = load(&adjustment->occurrences);
    float score = logit + load(&adjustment->bias);
    if (occurrences != 0) score = score < 0 ? score * settings.repetition_penalty : score / settings.repetition_penalty;
    return occurrences > 1 ? score - settings.presence_penalty - settings.frequency_penalty * (occurrences / 2) : score;
  }

  __device__ __forceinline__ float log_weight(float score, float best) const { return (score - best) * sharpness_; }

  __device__ __forceinline__ Tokens read(int chunk) const {
    Tokens tokens;
    tokens.first = chunk * NIBBLE_SAMPLE_CHUNK + threadIdx.x % 32 * kVecSize;
    const int count = vec_count(sample_.vocabulary - tokens.first);
    widen(fetch(sample_.logits, sample_.type, index(tokens.first), count), sample_.type, tokens.logits);
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      if (i >= count) tokens.logits[i] = -INFINITY;
      tokens.scores[i] = i < count ? score(tokens.first + i, tokens.logits[i]) : -INFINITY;
    }
    return tokens;
  }

  // Of those that rank before `bar`, with weights relative to that of the score `best`.
  __device__ __forceinline__ Tally tally(const Tokens& tokens, Key bar, float best) const {
    Tally all;
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      const int token = tokens.first + i;
      if (token >= sample_.vocabulary || key_of(tokens.scores[i], token) <= bar) continue;
      const float exponent = log_weight(tokens.scores[i], best);
      all.add({1, expf(exponent), is_greedy() ? exponent : exponent - log_time(token), token});
    }
    return all;
  }

  NibbleSettings settings;

 private:
  __device__ __forceinline__ float log_time(int token) const {
    const float u = (static_cast<float>(mix(mix(token ^ salt_[0]) + salt_[1])) + 0.5f) * 0x1p-32f;
    return logf(-log1pf(-fminf(u, 1 - 0x1p-24f)));
  }

  const NibbleSample& sample_;
  const int row_;
  uint32_t salt_[2];
  float sharpness_;
};

}  // namespace nibble::sampling
