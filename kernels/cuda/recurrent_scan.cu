// The recurrence, chunk after chunk. A warp holds 16 values' rows of one head's state as the sums of tensor cores.
//
// Every product is transposed, so that its sums are the left operand of the next one and never leave their registers.
// They are multiplied as TF32, which has f16's precision and f32's range.
//
// Lane 4g + t has sums for the columns 2t and 2t + 1 of a tile, which it takes as the depths t and t + 4 of an operand.
// Its rows g and g + 8 are the values 2g and 2g + 1, which are neighbours in memory.
#include "decoder.cuh"
#include "recurrent_records.cuh"

namespace nibble {
namespace chunking {

constexpr int kBlockValues = 16 * kWarps, kScanThreads = 2 * kThreads;
// So many teams of blocks take packed sequences by turns. Most sequences may have one token, and blocks for each of
// them would take long to find that out.
constexpr int kTeams = 8;

// One chunk in shared memory, by bytes.
template <int kType>
struct Stage {
  using Values = Rows<kType, kBlockValues>;
  static constexpr int kQueries = Keys<kType>::kBytes, kValues = 2 * kQueries, kRecord = kValues + Values::kBytes;
  static constexpr int kBytes = kRecord + kRecordFloats * 4, kCount = kMaxSharedBytes / kBytes;
  static_assert(kCount >= 2);
};

// A tile of 16 values by 8 tokens or key channels.
using Sums = float[4];

// Tiles' right operands, for each 8 tokens.
using Rights = uint32_t[kTokenTiles][2];

__device__ __forceinline__ void to_left(const Sums& sums, uint32_t (&left)[4]) {
  left[0] = for_tf32(sums[0]), left[1] = for_tf32(sums[2]), left[2] = for_tf32(sums[1]), left[3] = for_tf32(sums[3]);
}

template <int kType>
__device__ __forceinline__ float2 widen_pair(uint32_t word) {
  return {to_float(word & 0xffff, kType), to_float(word >> 16, kType)};
}

// Eight channels of the keys or queries at `at`. They are the depth of the product, unless the tokens are.
template <int kType, bool kTokensAreDepth>
__device__ __forceinline__ void load_rights(Rights& rights, int at, int tile) {
  constexpr int kPitch = Keys<kType>::kPitch;
  const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  at += tile * kTileSide * bytes_of(kType);
  uint32_t words[4];
  if constexpr (kType != NIBBLE_F32) load_matrices<kTokensAreDepth>(words, at + lane * kPitch);
#pragma unroll
  for (int i = 0; i < kTokenTiles; ++i) {
    if constexpr (kType == NIBBLE_F32) {
      const int first = at + i * kTileSide * kPitch + (kTokensAreDepth ? 2 * t * kPitch + 4 * g : g * kPitch + 8 * t);
      rights[i][0] = for_tf32(shared<float>(first));
      rights[i][1] = for_tf32(shared<float>(first + (kTokensAreDepth ? kPitch : 4)));
    } else {
      const float2 pair = widen_pair<kType>(words[i]);
      rights[i][0] = __float_as_uint(pair.x), rights[i][1] = __float_as_uint(pair.y);
    }
  }
}

// Multiplies each token's sums by its entry of the diagonal at `at`.
__device__ __forceinline__ void scale_tokens(Sums (&sums)[kTokenTiles], int at) {
#pragma unroll
  for (int i = 0; i < kTokenTiles; ++i) {
    const float2 factors = shared<float2>(at + (i * kTileSide + threadIdx.x % 4 * 2) * 4);
    sums[i][0] *= factors.x, sums[i][1] *= factors.y, sums[i][2] *= factors.x, sums[i][3] *= factors.y;
  }
}

// Adds the triangle at `at` times `terms`.
__device__ __forceinline__ void add_triangle(Sums (&sums)[kTokenTiles], const Sums (&terms)[kTokenTiles], int at) {
#pragma unroll
  for (int j = 0; j < kTokenTiles; ++j) {
    uint32_t left[4];
    to_left(terms[j], left);
#pragma unroll
    for (int i = j; i < kTokenTiles; ++i) {
      const float2 right = shared<float2>(at + tile_at(i, j) * 4 + threadIdx.x % 32 * 8);
      multiply_add<NIBBLE_F32>(sums[i], left, __float_as_uint(right.x), __float_as_uint(right.y));
    }
  }
}

// Takes the state through the chunk at `stage`. `outputs` start as zeros.
template <int kType, bool kCorrects>
__device__ __forceinline__ void advance(Sums (&state)[kKeyTiles], Sums (&outputs)[kTokenTiles], int stage) {
  using S = Stage<kType>;
  const int record = stage + S::kRecord;
  Sums recalled[kTokenTiles] = {};
#pragma unroll
  for (int tile = 0; tile < kKeyTiles; ++tile) {
    uint32_t left[4];
    Rights keys, queries;
    to_left(state[tile], left);
    if (kCorrects) load_rights<kType, false>(keys, stage, tile);
    load_rights<kType, false>(queries, stage + S::kQueries, tile);
#pragma unroll
    for (int i = 0; i < kTokenTiles; ++i) {
      if (kCorrects) multiply_add<NIBBLE_F32>(recalled[i], left, keys[i][0], keys[i][1]);
      multiply_add<NIBBLE_F32>(outputs[i], left, queries[i][0], queries[i][1]);
    }
  }
  if (kCorrects) scale_tokens(recalled, record + kRecall * 4);
  scale_tokens(outputs, record + kRead * 4);

  Sums values[kTokenTiles], mixed[kTokenTiles] = {};
#pragma unroll
  for (int i = 0; i < kTokenTiles; ++i) {
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const int token = i * kTileSide + threadIdx.x % 4 * 2 + j;
      const int at = stage + S::kValues + token * S::Values::kPitch + threadIdx.x / 4 * 2 * bytes_of(kType);
      const float2 pair = kType == NIBBLE_F32 ? shared<float2>(at) : widen_pair<kType>(shared<uint32_t>(at));
      values[i][j] = pair.x - recalled[i][j], values[i][2 + j] = pair.y - recalled[i][2 + j];
    }
  }
  if (kCorrects) add_triangle(mixed, values, record + kMix * 4);
  Sums(&changes)[kTokenTiles] = kCorrects ? mixed : values;
  add_triangle(outputs, changes, record + kAttend * 4);

  scale_tokens(changes, record + kWrite * 4);
  uint32_t lefts[kTokenTiles][4];
#pragma unroll
  for (int i = 0; i < kTokenTiles; ++i) to_left(changes[i], lefts[i]);
  const float total = shared<float>(record + kTotal * 4);
  // Several tiles go by turns, so that none waits for its own last product.
  constexpr int kByTurns = 4;
#pragma unroll
  for (int first = 0; first < kKeyTiles; first += kByTurns) {
    Rights keys[kByTurns];
#pragma unroll
    for (int turn = 0; turn < kByTurns; ++turn) {
      load_rights<kType, true>(keys[turn], stage, first + turn);
#pragma unroll
      for (float& sum : state[first + turn]) sum *= total;
    }
#pragma unroll
    for (int step = 0; step < kTokenTiles * kByTurns; ++step) {
      const int i = step / kByTurns, turn = step % kByTurns;
      multiply_add<NIBBLE_F32>(state[first + turn], lefts[i], keys[turn][i][0], keys[turn][i][1]);
    }
  }
}

// The state passes through shared memory, so that the loops over its layouts and types are short. It is value-major
// there.
template <int kType>
__device__ __forceinline__ float& staged(int value, int channel) {
  static_assert(kBlockValues * (kMaxKeySize + 1) * 4 <= 2 * Stage<kType>::kBytes);
  return shared<float>((value * (kMaxKeySize + 1) + channel) * 4);
}

// Calls `work` with each of a lane's sums, and with its place in shared memory.
template <int kType, class Work>
__device__ __forceinline__ void for_sums(Sums (&state)[kKeyTiles], Work work) {
#pragma unroll
  for (int i = 0; i < 4 * kKeyTiles; ++i) {
    work(state[i / 4][i % 4],
         staged<kType>(threadIdx.x / 4 * 2 + i % 4 / 2, i / 4 * kTileSide + threadIdx.x % 4 * 2 + i % 2));
  }
}

// A block's values of one head.
template <int kType, bool kCorrects>
struct Slice {
  using S = Stage<kType>;
  const NibbleRecurrence& r;
  int index, head, first_value;
  Sequence sequence = sequence_at(r, index);
  int chunks = (sequence.tokens - 1) / kTokens + 1;

  // Moves it between shared memory and the past or the present.
  template <bool kReads>
  __device__ __forceinline__ void move_state() const {
    constexpr int kInFlight = kReads ? 16 : 4;
    const int64_t any_head = int64_t{kReads ? sequence.source : sequence.target} * r.heads + head;
#pragma unroll 1
    for (int first = threadIdx.x; first < kBlockValues * kMaxKeySize; first += kInFlight * kScanThreads) {
      uint32_t bits[kInFlight] = {};
      float* places[kInFlight];
#pragma unroll
      for (int turn = 0; turn < kInFlight; ++turn) {
        const unsigned index = first + turn * kScanThreads;
        const int own = r.key_major ? index % kBlockValues : index / kMaxKeySize, value = first_value + own;
        const int channel = r.key_major ? index / kBlockValues : index % kMaxKeySize;
        places[turn] = &staged<kType>(own, channel);
        if (value >= r.value_size || channel >= r.key_size) continue;
        const int64_t at = r.key_major ? (any_head * r.key_size + channel) * r.value_size + value
                                       : (any_head * r.value_size + value) * r.key_size + channel;
        if (kReads && r.past && sequence.source >= 0) bits[turn] = fetch_early(r.past, r.state_type, at);
        if (!kReads) store_float(r.present, r.state_type, at, *places[turn]);
      }
#pragma unroll
      for (int turn = 0; turn < kInFlight; ++turn) {
        if (kReads) *places[turn] = to_float(bits[turn], r.state_type);
      }
    }
  }

  // There is a group of copies even past the last chunk.
  __device__ __forceinline__ void start(int chunk) const {
    if (chunk < chunks) {
      constexpr int kFloats = kCorrects ? kRecordFloats : kMix;
      const int stage = chunk % S::kCount * S::kBytes, count = sequence.tokens - chunk * kTokens;
      const int64_t row = sequence.first_row + chunk * kTokens;
      start_keys<kType>(stage, r, head, row, count);
      S::Values::start(stage + S::kValues, r.value, row, count, head * r.value_size + first_value,
                       r.value_size - first_value);
      const float* record = r.records + (Chunk::number(r, index, sequence, chunk) * r.heads + head) * kRecordFloats;
#pragma unroll
      for (int first = 0; first < kFloats; first += kThreads * 4) {
        const int at = first + threadIdx.x % kThreads * 4;
        if (at < kFloats) start_copy(stage + S::kRecord + at * 4, record + at, true);
      }
    }
    commit_copies();
  }

  __device__ __forceinline__ void write(int chunk, const Sums (&outputs)[kTokenTiles]) const {
    const int value = first_value + threadIdx.x / 4 * 2, first = chunk * kTokens + threadIdx.x % 4 * 2;
    const int64_t pitch = int64_t{r.heads} * r.value_size * bytes_of(kType);
    const int left = value < r.value_size ? sequence.tokens - first : 0;
    char* to = static_cast<char*>(r.output) + (sequence.first_row + first) * pitch +
               int64_t{head * r.value_size + value} * bytes_of(kType);
#pragma unroll
    for (int i = 0; i < 2 * kTokenTiles; ++i) {
      const float low = outputs[i / 2][i % 2], high = outputs[i / 2][2 + i % 2];
      const bool is_token = i / 2 * kTileSide + i % 2 < left;
      if (is_token && kType == NIBBLE_F32) store(reinterpret_cast<float2*>(to), {low, high});
      if (is_token && kType != NIBBLE_F32) store(reinterpret_cast<uint32_t*>(to), to_pair(low, high, kType));
      to += i % 2 ? (kTileSide - 1) * pitch : pitch;
    }
  }
};

// The block's second half only copies, since a warp that multiplies has no time to spare.
template <int kType, bool kCorrects>
__device__ __forceinline__ void scan(const Slice<kType, kCorrects>& slice) {
  using S = Stage<kType>;
  const bool multiplies = threadIdx.x < kThreads;
  // The previous launch has made only the records.
  slice.template move_state<true>();
  __syncthreads();
  Sums state[kKeyTiles];
  if (multiplies) for_sums<kType>(state, [](float& sum, float& place) { sum = place; });
  __syncthreads();
  follow_previous();
#pragma unroll 1
  for (int chunk = 1 - S::kCount; chunk < slice.chunks; ++chunk) {
    await_copies<S::kCount - 2>();
    __syncthreads();
    if (!multiplies) {
      slice.start(chunk + S::kCount - 1);
    } else if (chunk >= 0) {
      Sums outputs[kTokenTiles] = {};
      advance<kType, kCorrects>(state, outputs, chunk % S::kCount * S::kBytes);
      slice.write(chunk, outputs);
    }
  }
  __syncthreads();
  if (!slice.r.present || slice.sequence.target < 0) return;
  if (multiplies) for_sums<kType>(state, [](float& sum, float& place) { place = sum; });
  __syncthreads();
  slice.template move_state<false>();
}

// The first sequence of more than one token among every `step`th from `first` on, or else the batch.
__device__ __forceinline__ int next_sequence(const NibbleRecurrence& r, int64_t first, int step) {
  if (!r.packing.cumulative) return first < r.batch ? first : r.batch;
  int found = r.batch;
  for (; found == r.batch && first < r.batch; first += 32 * step) {
    const int64_t own = first + threadIdx.x % 32 * step;
    if (own < r.batch && bound_of(r, own + 1) - bound_of(r, own) > 1) found = own;
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) {
      found =
          min(found, static_cast<int>(__float_as_uint(__shfl_xor_sync(kAllLanes, __uint_as_float(found), distance))));
    }
  }
  return found;
}

template <int kType, bool kCorrects>
__global__ void __launch_bounds__(kScanThreads) scan_kernel(const __grid_constant__ NibbleRecurrence r, int teams) {
  const int slices = ceil_div(r.value_size, kBlockValues), block = blockIdx.x;
  for (int index = next_sequence(r, block / slices / r.heads, teams); index < r.batch;
       index = next_sequence(r, int64_t{index} + teams, teams)) {
    scan(Slice<kType, kCorrects>{r, index, block / slices % r.heads, block % slices * kBlockValues});
    __syncthreads();
  }
  follow_previous();
}

}  // namespace chunking

cudaError_t launch_chunks(const NibbleRecurrence& r, const Target& target) {
  using namespace chunking;
  int sharers = kWarps;
  while (r.heads / r.key_heads % sharers != 0 || r.heads / r.query_heads % sharers != 0) --sharers;
  const int teams = r.packing.cumulative && r.batch > kTeams ? kTeams : r.batch;
  const int64_t blocks = int64_t{teams} * r.heads * ceil_div(r.value_size, kBlockValues);
  return with_type(r.type, [&](auto type) {
    constexpr int kType = decltype(type)::value, kBytes = Stage<kType>::kCount * Stage<kType>::kBytes;
    NIBBLE_TRY(launch<record_kernel<kType>>(target, r.heads / sharers * Chunk::count(r), kThreads,
                                            Products<kType>::kEnd, r, sharers));
    return r.corrects ? launch<scan_kernel<kType, true>>(target, blocks, kScanThreads, kBytes, r, teams)
                      : launch<scan_kernel<kType, false>>(target, blocks, kScanThreads, kBytes, r, teams);
  });
}

}  // namespace nibble
