// Sampling without a sort, in three launches. The first summarizes each chunk of a row. The second finds the race's
// winner, and tallies the tokens that rank before it. One block of the third holds that against the limits.
//
// If the winner is outside a limit, so is every token that ranks after it, and the race is decided among those before
// it. Such a pass reads only the chunks whose best token is one of them.
#include "decoder.cuh"
#include "sample_summary.cuh"

namespace nibble {
namespace sampling {

// In the first two launches, each warp has a chunk.
constexpr int kSummaryWarps = 8, kRaceWarps = 16;

__global__ void __launch_bounds__(kSummaryWarps * 32) summary_kernel(const __grid_constant__ NibbleSample sample) {
  const int chunks = ceil_div(sample.vocabulary, NIBBLE_SAMPLE_CHUNK), per_row = ceil_div(chunks, kSummaryWarps);
  const int index = blockIdx.x / per_row, chunk = blockIdx.x % per_row * kSummaryWarps + threadIdx.x / 32;
  follow_previous();
  if (chunk >= chunks) return;
  const Row row(sample, index);
  const Tokens tokens = row.read(chunk);
  Summary summary{-INFINITY, 0, -INFINITY, {}};
#pragma unroll
  for (int i = 0; i < kVecSize; ++i) {
    summary.best_logit = fmaxf(summary.best_logit, tokens.logits[i]);
    summary.best_score = fmaxf(summary.best_score, tokens.scores[i]);
    if (tokens.first + i < sample.vocabulary && !(fabsf(tokens.scores[i]) < INFINITY)) summary.logit_weight = NAN;
  }
  summary.best_logit = largest_over_lanes(summary.best_logit);
  summary.best_score = largest_over_lanes(summary.best_score);
#pragma unroll
  for (const float logit : tokens.logits) summary.logit_weight += expf(logit - summary.best_logit);
  summary.logit_weight = sum_over_lanes(summary.logit_weight, 32);
  summary.tally = row.tally(tokens, 0, summary.best_score).over_lanes();
  if (threadIdx.x % 32 == 0) summary.write(place_of(sample, index, chunk, kSummary));
}

// Every block adds up the whole row, so that none waits for another.
__device__ __forceinline__ Summary summarize(const NibbleSample& sample, const Row& row, int index, int chunks) {
  Summary all{-INFINITY, 0, -INFINITY, {}};
#pragma unroll 2
  for (int chunk = threadIdx.x; chunk < chunks; chunk += blockDim.x) {
    const Summary part = Summary::read(place_of(sample, index, chunk, kSummary));
    all.best_logit = fmaxf(all.best_logit, part.best_logit), all.best_score = fmaxf(all.best_score, part.best_score);
  }
  all.best_logit = largest_over_block(all.best_logit);
  all.best_score = sample.adjustments ? largest_over_block(all.best_score) : all.best_logit;
#pragma unroll 2
  for (int chunk = threadIdx.x; chunk < chunks; chunk += blockDim.x) {
    const Summary part = Summary::read(place_of(sample, index, chunk, kSummary));
    const float shift = row.log_weight(part.best_score, all.best_score);
    all.logit_weight += part.logit_weight * expf(part.best_logit - all.best_logit);
    all.tally.add({part.tally.count, part.tally.weight * expf(shift), part.tally.lead + shift, part.tally.winner});
  }
  return {all.best_logit, sum_over_block(all.logit_weight), all.best_score, over_block(all.tally)};
}

__global__ void __launch_bounds__(kRaceWarps * 32) race_kernel(const __grid_constant__ NibbleSample sample) {
  const int chunks = ceil_div(sample.vocabulary, NIBBLE_SAMPLE_CHUNK), per_row = ceil_div(chunks, kRaceWarps);
  const int index = blockIdx.x / per_row, chunk = blockIdx.x % per_row * kRaceWarps + threadIdx.x / 32;
  const Row row(sample, index);
  follow_previous();
  if (!row.has_limits() && blockIdx.x % per_row != 0) return;
  const Tokens tokens = row.read(chunk);
  const Summary all = summarize(sample, row, index, chunks);
  if (chunk == 0 && threadIdx.x == 0) all.write(place_of(sample, index, 0, kOutcome));
  const int winner = all.tally.winner;
  if (!row.has_limits() || chunk >= chunks || winner >= sample.vocabulary) return;
  const float score = row.score(winner, row.logit(winner));
  const Tally before = row.tally(tokens, key_of(score, winner), all.best_score).over_lanes();
  if (threadIdx.x % 32 == 0) write_tally(place_of(sample, index, chunk, kBeforeWinner), before);
}

// One block's work. All of its threads take every step together. After the warps' tallies, shared memory has a best
// value for each chunk.
class Drawing {
 public:
  __device__ __forceinline__ explicit Drawing(const NibbleSample& sample)
      : sample_(sample), row_(sample, blockIdx.x), chunks_(ceil_div(sample.vocabulary, NIBBLE_SAMPLE_CHUNK)) {}

  __device__ __forceinline__ void run() {
    NibbleDraw* const draw = sample_.draws + blockIdx.x;
    const Summary outcome = Summary::read(place_of(sample_, blockIdx.x, 0, kOutcome));
    const Tally& all = outcome.tally;
    best_logit_ = outcome.best_logit, best_score_ = outcome.best_score, log_total_ = logf(outcome.logit_weight);
    if (!(log_total_ < INFINITY) || all.winner >= sample_.vocabulary) {
      if (threadIdx.x == 0) store(&draw->token, -1);
      return;
    }
    const int given = row_.settings.given;
    const int token = given >= 0 && given < sample_.vocabulary ? given : draw_within_limits(all);
    report_alternatives(draw);
    if (threadIdx.x != 0) return;
    store(&draw->token, token);
    store(&draw->logprob, row_.logit(token) - best_logit_ - log_total_);
    NibbleCursor* const cursor = sample_.cursors + blockIdx.x;
    const auto raise = [](int32_t* value, uint32_t by) { store(value, static_cast<int32_t>(load(value) + by)); };
    store(&cursor->token, token);
    raise(&cursor->last_position, 1);
    raise(&cursor->length, 1);
    if (sample_.adjustments) raise(&sample_.adjustments[row_.index(token)].occurrences, 2);
  }

 private:
  static __device__ __forceinline__ float& best_of(int chunk) { return shared<float>(kWarpTallyBytes + chunk * 4); }

  __device__ __forceinline__ Summary summary(int chunk) const {
    return Summary::read(place_of(sample_, blockIdx.x, chunk, kSummary));
  }

  // The second launch has shared out this pass.
  __device__ __forceinline__ Tally tally_before_winner() const {
    Tally own;
    for (int chunk = threadIdx.x; chunk < chunks_; chunk += blockDim.x) {
      own.add(read_tally(place_of(sample_, blockIdx.x, chunk, kBeforeWinner)));
      best_of(chunk) = summary(chunk).best_score;
    }
    return over_block(own);
  }

  __device__ __forceinline__ Tally tally_before(Key bar) const {
    Tally own;
    for (int chunk = threadIdx.x / 32; chunk < chunks_; chunk += blockDim.x / 32) {
      if (key_of(best_of(chunk), 0) > bar) own.add(row_.tally(row_.read(chunk), bar, best_score_));
    }
    return over_block(own);
  }

  // At most the number of tokens before `bar`, without reading any.
  __device__ __forceinline__ float chunks_before(Key bar) const {
    float own = 0;
    for (int chunk = threadIdx.x; chunk < chunks_; chunk += blockDim.x) own += key_of(best_of(chunk), kTokenMask) > bar;
    return sum_over_block(own);
  }

  // Whether the top k, which reach past `inside`, weigh more than `weight`. The search for their end stops as soon as
  // that is clear.
  __device__ __forceinline__ bool top_k_outweigh(float weight, Key inside) const {
    const float k = row_.settings.top_k;
    for (Key low = 0, high = inside; high - low > 1;) {
      const Key bar = low + (high - low) / 2;
      if (chunks_before(bar) > k) {
        low = bar;
        continue;
      }
      const Tally before = tally_before(bar);
      if (before.count <= k && before.weight > weight) return true;
      if (before.count >= k && before.weight <= weight) return false;
      (before.count < k ? high : low) = bar;
    }
    return true;
  }

  __device__ __forceinline__ int draw_within_limits(const Tally& all) const {
    const NibbleSettings& settings = row_.settings;
    const bool has_k = row_.has_top_k(), has_p = settings.top_p < 1;
    if (!row_.has_limits()) return all.winner;
    for (int token = all.winner;;) {
      const float score = row_.score(token, row_.logit(token)), own = expf(row_.log_weight(score, best_score_));
      const Key key = key_of(score, token);
      const Tally before = token == all.winner ? tally_before_winner() : tally_before(key);
      if (before.winner >= sample_.vocabulary) return token;
      // What the top k must weigh for the token to stay.
      const float needed = before.weight / settings.top_p;
      bool stays = own >= settings.min_p && (!has_k || before.count < settings.top_k);
      stays = stays && (!has_p || all.weight > needed);
      if (stays && has_k && has_p && !(before.weight + own > needed)) stays = top_k_outweigh(needed, key);
      if (stays) return token;
      token = before.winner;
    }
  }

  // Each turn takes the best chunk's best logit, and finds what is left of that chunk.
  __device__ __forceinline__ void report_alternatives(NibbleDraw* draw) const {
    const int count = min(min(row_.settings.alternatives, NIBBLE_MAX_ALTERNATIVES), sample_.vocabulary);
    __syncthreads();
    for (int chunk = threadIdx.x; chunk < chunks_ && count > 0; chunk += blockDim.x) {
      best_of(chunk) = summary(chunk).best_logit;
    }
    Key last = ~Key{0};
    for (int rank = 0; rank < count; ++rank) {
      Tally own;
      for (int chunk = threadIdx.x; chunk < chunks_; chunk += blockDim.x) own.add({0, 0, best_of(chunk), chunk});
      const int chunk = over_block(own).winner;
      const Tokens tokens = row_.read(chunk);
      const Tally taken = best_logit_after(tokens, last);
      last = key_of(taken.lead, taken.winner);
      const float left = best_logit_after(tokens, last).lead;
      if (threadIdx.x != chunk % blockDim.x) continue;
      best_of(chunk) = left;
      store(draw->alternatives + rank, taken.winner);
      store(draw->logprobs + rank, taken.lead - best_logit_ - log_total_);
    }
  }

  static __device__ __forceinline__ Tally best_logit_after(const Tokens& tokens, Key bar) {
    Tally own;
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      if (key_of(tokens.logits[i], tokens.first + i) < bar) own.add({0, 0, tokens.logits[i], tokens.first + i});
    }
    return own.over_lanes();
  }

  const NibbleSample& sample_;
  const Row row_;
  const int chunks_;
  float best_logit_, best_score_, log_total_;
};

__global__ void __launch_bounds__(kMaxWarps * 32) draw_kernel(const __grid_constant__ NibbleSample sample) {
  Drawing drawing(sample);
  follow_previous();
  drawing.run();
}

}  // namespace sampling

cudaError_t launch_sample(const NibbleSample& sample, const Target& target) {
  using namespace sampling;
  const int chunks = ceil_div(sample.vocabulary, NIBBLE_SAMPLE_CHUNK);
  const auto blocks = [&](int warps) { return int64_t{sample.rows} * ceil_div(chunks, warps); };
  NIBBLE_TRY(launch<summary_kernel>(target, blocks(kSummaryWarps), kSummaryWarps * 32, 0, sample));
  NIBBLE_TRY(launch<race_kernel>(target, blocks(kRaceWarps), kRaceWarps * 32, kWarpTallyBytes, sample));
  const int warps = chunks < kMaxWarps ? chunks : kMaxWarps;
  return launch<draw_kernel>(target, sample.rows, warps * 32, kWarpTallyBytes + chunks * 4, sample);
}

}  // namespace nibble

NIBBLE_ENTRY(sample, NibbleSample, "sampling")
