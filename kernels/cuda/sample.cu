// Sampling without a sort, in two launches. The first summarizes each chunk of a row, and runs its race. In the second,
// one block finds the winner of the whole row, and holds it against the limits.
//
// If the winner is outside a limit, so is every token that ranks after it, and the race is decided among those before
// it. A chunk's winner that is one of them stays its winner, so few chunks race again.
//
// No sum depends on the number of asks, so an ask has the same answer in any batch.
#include "decoder.cuh"
#include "sample_row.cuh"
#include "sample_summary.cuh"

namespace nibble {
namespace sampling {

constexpr int kSummaryWarps = 4, kChunksPerLook = 2 * kMaxWarps;

template <int kType>
__global__ void __launch_bounds__(kSummaryWarps * 32) summary_kernel(const __grid_constant__ NibbleSample sample) {
  const int chunks = chunks_of(sample), per_ask = ceil_div(chunks, kSummaryWarps);
  const int index = blockIdx.x / per_ask, chunk = blockIdx.x % per_ask * kSummaryWarps + threadIdx.x / 32;
  follow_previous();
  const Row<kType> row(sample, index);
  if (chunk >= chunks || !row.exists()) return;
  float total = 0;
  Tokens tokens = row.logits(chunk, total);
  const float best_logit = tokens.best();
  tokens.each([&](float logit, int) { total += power_of_two((logit - best_logit) * kLog2E); });
  float best = best_logit;
  if (!row.is_plain()) row.score(tokens, total), best = tokens.best();
  const Race race(row.ask);
  Tally own;
  if (best > -INFINITY && race.is_greedy) {
    own = {0, 0, 0, tokens.first_with(best)};
  } else if (best > -INFINITY) {
    own = race.run(tokens, best);
  }
  const Summary summary{best_logit, sum_over_lanes(total, 32), best, own.over_lanes()};
  if (threadIdx.x % 32 == 0) summary.write(sample, index, chunk);
}

// What a block keeps of each chunk, in shared memory after the warps' tallies.
struct alignas(16) Chunk {
  float best;
  float weight;
  float lead;  // without a winner, none of its tokens does better
  int winner;
};

// One block's work. All of its threads take every step together.
template <int kType>
class Drawing {
 public:
  __device__ __forceinline__ explicit Drawing(const NibbleSample& sample)
      : sample_(sample), row_(sample, blockIdx.x), race_(row_.ask), chunks_(chunks_of(sample)) {}

  __device__ __forceinline__ void run() {
    NibbleDraw* const draw = sample_.draws + blockIdx.x;
    const NibbleAsk& ask = row_.ask;
    const Tally all = row_.exists() ? summarize() : Tally{};
    if (all.winner == kNobody || ask.given >= sample_.vocabulary) {
      if (threadIdx.x == 0) store(&draw->token, -1);
      return;
    }
    const int token = ask.given >= 0 ? ask.given : race_.is_greedy ? all.winner : draw_within_limits(all);
    report_alternatives(draw);
    if (threadIdx.x != 0) return;
    store(&draw->token, token);
    if (is_within(ask.destination, sample_.destinations)) store(sample_.tokens + ask.destination, token);
    store(&draw->logprob, row_.logit(token) - best_logit_ - log_total_);
    row_.count_drawn(token);
  }

 private:
  static __device__ __forceinline__ Chunk& kept(int chunk) {
    return shared<Chunk>(kWarpTallyBytes + chunk * sizeof(Chunk));
  }

  // It has no winner if anything is not finite.
  __device__ __forceinline__ Tally summarize() {
    float best_logit = -INFINITY, best_score = -INFINITY, total = 0;
    for (int chunk = threadIdx.x; chunk < chunks_; chunk += blockDim.x) {
      const Summary part = Summary::read(sample_, blockIdx.x, chunk);
      best_logit = fmaxf(best_logit, part.best_logit), best_score = fmaxf(best_score, part.best_score);
    }
    best_logit_ = largest_over_block(best_logit);
    best_score_ = row_.is_plain() ? best_logit_ : largest_over_block(best_score);
    Tally own;
    for (int chunk = threadIdx.x; chunk < chunks_; chunk += blockDim.x) {
      const Summary part = Summary::read(sample_, blockIdx.x, chunk);
      const float shift = race_.exponent(part.best_score, best_score_);
      total += part.logit_weight * expf(part.best_logit - best_logit_);
      const Tally tally{0, part.tally.weight * power_of_two(shift), part.tally.lead + shift, part.tally.winner};
      own.add(tally);
      kept(chunk) = {part.best_score, tally.weight, tally.lead, tally.winner};
    }
    log_total_ = logf(sum_over_block(total));
    return log_total_ < INFINITY ? over_block(own) : Tally{};
  }

  static __device__ __forceinline__ bool may_precede(int chunk, const Bar& bar) {
    return bar.follows(kept(chunk).best, chunk * NIBBLE_SAMPLE_CHUNK);
  }

  // This thread's share of some chunks.
  __device__ __forceinline__ Tally weigh_before(const Bar& bar, int first, int end) const {
    Tally own;
    for (int chunk = first + threadIdx.x / 32; chunk < end; chunk += blockDim.x / 32) {
      if (!may_precede(chunk, bar)) continue;
      Tokens scores = row_.scores(chunk);
      own.add(race_.weigh(scores, best_score_, bar));
    }
    return own;
  }

  __device__ __forceinline__ Tally weigh_before(const Bar& bar) const {
    return over_block(weigh_before(bar, 0, chunks_));
  }

  // Whether those before `bar` weigh less than `limit`. It stops once they would even with all of the unread chunks.
  __device__ __forceinline__ bool weigh_less(const Bar& bar, float limit) const {
    float own = 0;
    for (int first = 0; first < chunks_; first += kChunksPerLook) {
      const int end = min(first + kChunksPerLook, chunks_);
      own += weigh_before(bar, first, end).weight;
      float unread = 0;
      for (int chunk = end + threadIdx.x; chunk < chunks_; chunk += blockDim.x) {
        unread += may_precede(chunk, bar) ? kept(chunk).weight : 0;
      }
      if (sum_over_block(own + unread) < limit) return true;
    }
    return false;
  }

  // The bar only ever rises from one call to the next.
  __device__ __forceinline__ int winner_before(const Bar& bar) const {
    Tally own;
    for (int chunk = threadIdx.x; chunk < chunks_; chunk += blockDim.x) {
      Chunk& known = kept(chunk);
      if (known.winner == kNobody) continue;
      if (may_precede(chunk, bar) && bar.follows(row_.place_of(known.winner).score, known.winner)) {
        own.add({0, 0, known.lead, known.winner});
      } else {
        known.winner = kNobody;
      }
    }
    own = over_block(own);
    for (int chunk = threadIdx.x / 32; chunk < chunks_; chunk += blockDim.x / 32) {
      const Chunk known = kept(chunk);
      // A warp's lanes have all read this before any of them writes it.
      if (__shfl_sync(kAllLanes, known.winner == kNobody && known.lead >= own.lead && may_precede(chunk, bar), 0) == 0)
        continue;
      Tokens scores = row_.scores(chunk);
      scores.keep_before(bar);
      const Tally again = race_.run(scores, best_score_).over_lanes();
      if (threadIdx.x % 32 == 0) kept(chunk).lead = again.lead, kept(chunk).winner = again.winner;
      own.add(again);
    }
    return over_block(own).winner;
  }

  // At most the number of tokens before `bar`, without reading any.
  __device__ __forceinline__ float chunks_before(const Bar& bar) const {
    float own = 0;
    for (int chunk = threadIdx.x; chunk < chunks_; chunk += blockDim.x) {
      own += bar.follows(kept(chunk).best, (chunk + 1) * NIBBLE_SAMPLE_CHUNK - 1);
    }
    return sum_over_block(own);
  }

  // Whether the top k, which reach past `inside`, weigh more than `weight`. The search for their end stops as soon as
  // that is clear.
  __device__ __forceinline__ bool top_k_outweigh(float weight, const Bar& inside) const {
    const float k = row_.ask.settings.top_k;
    for (Key low = Bar{-INFINITY, 0}.key(), high = inside.key(); high - low > 1;) {
      const Key middle = low + (high - low) / 2;
      if (chunks_before(Bar::of(middle)) > k) {
        low = middle;
        continue;
      }
      const Tally before = weigh_before(Bar::of(middle));
      if (before.count <= k && before.weight > weight) return true;
      if (before.count >= k && before.weight <= weight) return false;
      (before.count < k ? high : low) = middle;
    }
    return true;
  }

  __device__ __forceinline__ bool stays(const Bar& place, float total) const {
    const NibbleSettings& settings = row_.ask.settings;
    const bool has_k = settings.top_k > 0 && settings.top_k < sample_.vocabulary, has_p = settings.top_p < 1;
    const float own = exp2f(race_.exponent(place.score, best_score_));
    if (own < settings.min_p || (has_k && chunks_before(place) >= settings.top_k)) return false;
    if (!has_k) return !has_p || weigh_less(place, total * settings.top_p);
    const Tally before = weigh_before(place);
    if (before.count >= settings.top_k) return false;
    if (!has_p || before.count == 0) return true;
    // What the top k must weigh for the token to stay.
    const float needed = before.weight / settings.top_p;
    return total > needed && (before.weight + own > needed || top_k_outweigh(needed, place));
  }

  __device__ __forceinline__ int draw_within_limits(const Tally& all) const {
    for (int token = all.winner;;) {
      const Bar place = row_.place_of(token);
      const int rival = stays(place, all.weight) ? kNobody : winner_before(place);
      if (rival == kNobody) return token;
      token = rival;
    }
  }

  // In each turn, the first warp takes the best chunk's best logit, and finds what is left of that chunk.
  __device__ __forceinline__ void report_alternatives(NibbleDraw* draw) const {
    const int count = min(min(row_.ask.settings.alternatives, NIBBLE_MAX_ALTERNATIVES), sample_.vocabulary);
    if (count <= 0) return;
    __syncthreads();
    for (int chunk = threadIdx.x; chunk < chunks_; chunk += blockDim.x) {
      kept(chunk).best = Summary::read(sample_, blockIdx.x, chunk).best_logit;
    }
    __syncthreads();
    Bar last{INFINITY, 0};
    for (int rank = 0; rank < count && threadIdx.x < 32; ++rank) {
      Tally own;
      for (int chunk = threadIdx.x; chunk < chunks_; chunk += 32) own.add({0, 0, kept(chunk).best, chunk});
      own = own.over_lanes();
      float unused = 0;
      Tokens logits = row_.logits(own.winner, unused);
      const auto keep_after = [&](float& logit, int token) {
        logit = Bar{logit, token}.follows(last.score, last.token) ? logit : -INFINITY;
      };
      logits.each(keep_after);
      last = {own.lead, Tally{0, 0, 0, logits.first_with(own.lead)}.over_lanes().winner};
      logits.each(keep_after);
      const float left = logits.best();
      if (threadIdx.x != own.winner % 32) continue;
      kept(own.winner).best = left;
      store(draw->alternatives + rank, last.token);
      store(draw->logprobs + rank, last.score - best_logit_ - log_total_);
    }
  }

  const NibbleSample& sample_;
  const Row<kType> row_;
  const Race race_;
  const int chunks_;
  float best_logit_, best_score_, log_total_;
};

template <int kType>
__global__ void __launch_bounds__(kMaxWarps * 32) draw_kernel(const __grid_constant__ NibbleSample sample) {
  Drawing<kType> drawing(sample);
  follow_previous();
  drawing.run();
}

}  // namespace sampling

cudaError_t launch_sample(const NibbleSample& sample, const Target& target) {
  using namespace sampling;
  const int chunks = chunks_of(sample), warps = chunks < kMaxWarps ? chunks : kMaxWarps;
  const int64_t blocks = int64_t{sample.count} * ceil_div(chunks, kSummaryWarps);
  return with_type(sample.type, [&](auto type) {
    constexpr int kType = decltype(type)::value;
    NIBBLE_TRY(launch<summary_kernel<kType>>(target, blocks, kSummaryWarps * 32, 0, sample));
    return launch<draw_kernel<kType>>(target, sample.count, warps * 32, kWarpTallyBytes + chunks * sizeof(Chunk),
                                      sample);
  });
}

}  // namespace nibble

NIBBLE_ENTRY(sample, NibbleSample, "sampling")
