// What a pass over some of a row's tokens finds: their number, their weight, and the winner of their race.
#pragma once

#include "aligned_vec.cuh"
#include "decoder.cuh"

namespace nibble::sampling {

// A warp reads a chunk. Each lane has so many vectors of it.
constexpr int kVecs = NIBBLE_SAMPLE_CHUNK / (32 * kVecSize);
constexpr float kLog2E = 1.44269504f;

// Tokens rank as their keys do.
using Key = uint64_t;
constexpr Key kTokenMask = (Key{1} << NIBBLE_TOKEN_BITS) - 1;

// A place in the ranking.
struct Bar {
  float score;
  int token;

  __device__ __forceinline__ bool follows(float other_score, int other_token) const {
    return other_score > score || (other_score == score && other_token < token);
  }

  __device__ __forceinline__ Key key() const {
    const uint32_t bits = score == 0 ? 0 : __float_as_uint(score);
    return Key{bits >> 31 ? ~bits : bits | 1u << 31} << NIBBLE_TOKEN_BITS | (kTokenMask - token);
  }

  static __device__ __forceinline__ Bar of(Key key) {
    const uint32_t high = key >> NIBBLE_TOKEN_BITS, bits = high >> 31 ? high ^ 1u << 31 : ~high;
    // No token has the key of -0, and every zero ranks before it.
    return {__uint_as_float(bits), bits == 1u << 31 ? INT_MAX : static_cast<int>(kTokenMask - (key & kTokenMask))};
  }
};

__device__ __forceinline__ float largest_over_lanes(float value) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

constexpr int kNobody = INT_MAX;

struct Tally {
  float count = 0;  // exact, since there are fewer than 2^24 tokens
  float weight = 0;
  float lead = -INFINITY;  // the binary logarithm of the winner's speed
  int winner = kNobody;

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

// A lane's share of a chunk: logits or scores. Those that are masked, or past the vocabulary, are -infinity.
struct Tokens {
  int first;
  float values[kVecs][kVecSize];

  __device__ __forceinline__ int token(int vec, int i = 0) const { return first + vec * 32 * kVecSize + i; }

  // Calls `visit(value, token)`, from the lowest token up.
  template <class Visit>
  __device__ __forceinline__ void each(Visit visit) {
#pragma unroll
    for (int vec = 0; vec < kVecs; ++vec) {
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) visit(values[vec][i], token(vec, i));
    }
  }

  __device__ __forceinline__ void keep_before(const Bar& bar) {
    each([&](float& value, int token) { value = bar.follows(value, token) ? value : -INFINITY; });
  }

  __device__ __forceinline__ int first_with(float wanted) {
    int found = kNobody;
    each([&](float value, int token) { found = value == wanted ? min(found, token) : found; });
    return found;
  }

  // Of the whole chunk.
  __device__ __forceinline__ float best() {
    float own = -INFINITY;
    each([&](float value, int) { own = fmaxf(own, value); });
    return largest_over_lanes(own);
  }
};

__device__ __forceinline__ uint32_t mix(uint32_t x) {
  x = (x ^ x >> 16) * 0x7feb352d;
  x = (x ^ x >> 15) * 0x846ca68b;
  return x ^ x >> 16;
}

// The weights and the times of one ask's tokens.
class Race {
 public:
  __device__ __forceinline__ explicit Race(const NibbleAsk& ask) {
    const NibbleSettings& settings = ask.settings;
    const uint32_t position = ask.position;
    salt_[0] = mix(settings.seed[0] + mix(position ^ mix(settings.seed[1])));
    salt_[1] = mix(settings.seed[1] + mix(salt_[0] ^ position));
    is_greedy = ask.given >= 0 || !(settings.temperature > 0);
    sharpness_ = is_greedy ? 1.0f : fminf(fmaxf(1.0f / settings.temperature, 1e-30f), 1e30f) * kLog2E;
  }

  // The binary logarithm of a weight, relative to that of the score `best`.
  __device__ __forceinline__ float exponent(float score, float best) const { return (score - best) * sharpness_; }

  // The weight and the winner of a lane's tokens. A step has pushed this code out of every cache, and fetching it takes
  // longer than running it. So it is a loop, which moves the next vector into the same registers.
  __device__ __forceinline__ Tally run(Tokens scores, float best) const {
    Tally own;
    float leading_weight = 0, leading_time = 1;
#pragma unroll 1
    for (int vec = 0; vec < kVecs; ++vec) {
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) {
        const int token = scores.token(vec, i);
        const float weight = power_of_two(exponent(scores.values[0][i], best)), time = time_of(token);
        own.weight += weight;
        if (weight * leading_time > leading_weight * time)
          leading_weight = weight, leading_time = time, own.winner = token;
#pragma unroll
        for (int later = 1; later < kVecs; ++later) scores.values[later - 1][i] = scores.values[later][i];
      }
    }
    own.lead = log2f(leading_weight / leading_time);
    return own;
  }

  // The count and the weight of those before `bar`.
  __device__ __forceinline__ Tally weigh(Tokens& scores, float best, const Bar& bar) const {
    // Ties go to the lower token. In the bar's own chunk the others are lowered, so that one comparison does for all.
    const int chunk = scores.first / NIBBLE_SAMPLE_CHUNK, own_chunk = bar.token / NIBBLE_SAMPLE_CHUNK;
    if (chunk == own_chunk) scores.keep_before(bar);
    const float below = chunk <= own_chunk ? nextafterf(bar.score, -INFINITY) : bar.score;
    Tally own;
    scores.each([&](float score, int) {
      const float weight = power_of_two(exponent(score, best));
      if (score > below) own.count += 1, own.weight += weight;
    });
    return own;
  }

  bool is_greedy;

 private:
  // At a weight of 1. Winners have a small u, for which the hardware's logarithm is too coarse.
  __device__ __forceinline__ float time_of(int token) const {
    const float u = fmaf(static_cast<float>(mix(mix(token ^ salt_[0]) + salt_[1])), 0x1p-32f, 0x1p-33f);
    const float series = u * fmaf(u, fmaf(u, fmaf(u, 1 / 4.0f, 1 / 3.0f), 1 / 2.0f), 1);
    const float logarithm = -fast_log(fmaxf(1 - u, 0x1p-24f));
    return u < 1 / 32.0f ? series : logarithm;
  }

  uint32_t salt_[2];
  float sharpness_;
};

}  // namespace nibble::sampling
