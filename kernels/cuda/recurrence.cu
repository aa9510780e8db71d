// The recurrence, token by token. A block holds up to 128 values' rows of one head's state in its registers.
//
// For a decode step it also runs the convolution before it and the norm after it, and has read all but the token's own
// inputs by the time that the previous launch ends.
#include "decoder.cuh"
#include "recurrent.cuh"

namespace nibble {
namespace stepping {

using namespace recurrent;

constexpr int kSide = kMaxKeySize, kThreads = 4 * kSide;
// A warp's rows of the state, and a lane's part of each.
constexpr int kRows = kVecSize, kColumns = kSide / 32;

// Each quarter of a block reads one of a token's inputs. Shared memory has a row of floats for each, then those below.
enum Role { kQuery, kKey, kValue, kGate };
enum { kGates = kGate, kChanges, kOutputs, kSharedRows };

__device__ __forceinline__ float& slot(int row, int index) { return shared<float>((row * kSide + index) * 4); }

__device__ __forceinline__ void read_slots(int row, int first, float* values) {
  const float4 four = shared<float4>((row * kSide + first) * 4);
  values[0] = four.x, values[1] = four.y, values[2] = four.z, values[3] = four.w;
}

// Gives each lane the warp's sum of values[lane * kCount / 32], for about one shuffle a value.
template <int kCount>
__device__ __forceinline__ float share_sums(const float (&values)[kCount], int distance = 16) {
  if constexpr (kCount == 1) {
    return sum_over_lanes(values[0], 2 * distance);
  } else {
    const bool is_upper = threadIdx.x & distance;
    float kept[kCount / 2];
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const float lower = values[i], upper = values[kCount / 2 + i];
      kept[i] = (is_upper ? upper : lower) + __shfl_xor_sync(kAllLanes, is_upper ? lower : upper, distance);
    }
    return share_sums(kept, distance / 2);
  }
}

// A thread's part of the state. If `kPlain`, that is value-major f32, in aligned vectors.
template <bool kPlain>
struct Tile {
  const NibbleRecurrence& r;
  int64_t head_at;
  int row, column;
  float values[kRows][kColumns] = {};

  __device__ __forceinline__ int64_t at(int i, int j) const {
    return head_at + (!kPlain && r.key_major ? int64_t{column + j} * r.value_size + row + i
                                             : int64_t{row + i} * r.key_size + column + j);
  }

  __device__ __forceinline__ void read() {
    if constexpr (kPlain) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if (row + i >= r.value_size || column >= r.key_size) continue;
        const float4 four = load_early(reinterpret_cast<const float4*>(static_cast<const float*>(r.past) + at(i, 0)));
        values[i][0] = four.x, values[i][1] = four.y, values[i][2] = four.z, values[i][3] = four.w;
      }
    } else {
      Vec vecs[kColumns] = {};
#pragma unroll
      for (int j = 0; j < kColumns; ++j) {
        const int count = column + j < r.key_size ? vec_count(r.value_size - row) : 0;
        if (r.key_major) vecs[j] = fetch(r.past, r.state_type, at(0, j), count);
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          if (!r.key_major && i < count) vecs[j].words[i] = fetch_one(r.past, NIBBLE_F32, at(i, j));
        }
      }
#pragma unroll
      for (int j = 0; j < kColumns; ++j) {
        float line[kRows];
        widen(vecs[j], r.state_type, line);
#pragma unroll
        for (int i = 0; i < kRows; ++i) values[i][j] = line[i];
      }
    }
  }

  __device__ __forceinline__ void write() const {
    float* const present = static_cast<float*>(r.present);
    if constexpr (kPlain) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        if (row + i >= r.value_size || column >= r.key_size) continue;
        store(reinterpret_cast<float4*>(present + at(i, 0)), {values[i][0], values[i][1], values[i][2], values[i][3]});
      }
    } else {
#pragma unroll
      for (int j = 0; j < kColumns; ++j) {
        const int count = column + j < r.key_size ? vec_count(r.value_size - row) : 0;
        float line[kRows];
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          line[i] = values[i][j];
          if (!r.key_major && i < count) store(present + at(i, j), line[i]);
        }
        if (r.key_major) put(present, r.state_type, at(0, j), narrow(line, r.state_type), count);
      }
    }
  }
};

// One channel of the convolution, for one token. Its arrays go by age.
struct Window {
  float weights[kTaps] = {}, bias = 0;
  uint32_t x[kTaps] = {};

  __device__ __forceinline__ void read(const NibbleConvolution& c, int sequence, int channel) {
    bias = load_early(c.table + int64_t{kTaps} * c.channels + channel);
#pragma unroll
    for (int age = 0; age < kTaps; ++age) {
      weights[age] = load_early(c.table + int64_t{kTaps - 1 - age} * c.channels + channel);
      if (age > 0 && age < c.taps && c.past)
        x[age] = fetch_early(c.past, c.type, history_at(c, sequence, age, channel));
    }
  }

  __device__ __forceinline__ float apply(const NibbleConvolution& c) const {
    float sum = bias;
#pragma unroll
    for (int age = kTaps - 1; age >= 0; --age) sum += weights[age] * to_float(x[age], c.type);
    return c.silu ? sum * sigmoid(sum) : sum;
  }

  __device__ __forceinline__ void write(const NibbleConvolution& c, int sequence, int channel) const {
#pragma unroll
    for (int age = 1; age < kTaps; ++age) {
      if (age < c.taps)
        store_float(c.present, c.type, history_at(c, sequence, age, channel), to_float(x[age - 1], c.type));
    }
  }
};

// `finishes` says that a block holds one whole group of the norm, and so runs it.
template <bool kPlain>
__global__ void __launch_bounds__(kThreads) step_kernel(const __grid_constant__ NibbleRecurrence r, bool finishes) {
  const int slices = ceil_div(r.value_size, kSide), first_row = blockIdx.x % slices * kSide;
  const int head = blockIdx.x / slices % r.heads, sequence = blockIdx.x / slices / r.heads;
  const int role = threadIdx.x / kSide, index = threadIdx.x % kSide, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int sharers = r.heads / (role == kQuery ? r.query_heads : r.key_heads);
  const bool is_inside = role < kValue ? index < r.key_size : first_row + index < r.value_size;
  const int column = role < kValue ? head / sharers * r.key_size + index : head * r.value_size + first_row + index;
  const bool reads = is_inside && (role != kGate || finishes), convolves = r.counters && is_inside && role != kGate;
  NibbleByToken source = role == kQuery ? r.query : role == kKey ? r.key : role == kValue ? r.value : r.norm.gate;
  int channel = column;
  if (convolves) {
    channel += (static_cast<const char*>(source.data) - static_cast<char*>(r.convolution.output)) / bytes_of(r.type);
    source = r.convolution.input;
  }

  if (!kPlain || !r.past_is_older) follow_previous();
  Tile<kPlain> state{r, (int64_t{sequence} * r.heads + head) * r.value_size * r.key_size, first_row + warp * kRows,
                     lane * kColumns};
  if (r.past) state.read();
  Window window;
  if (convolves) window.read(r.convolution, sequence, channel);
  const bool normalizes = finishes && r.norm.gain;
  const float gain =
      normalizes && role == kGate && is_inside ? to_float(fetch_early(r.norm.gain, r.type, index), r.type) : 1;
  const float skip = r.skips ? to_float(fetch_early(r.skips, r.type, head), r.type) : 0;
  const Gates gates(r, head);
  follow_previous();

  unsigned earlier_readers = 0;
  for (int token = 0; token < r.tokens; ++token) {
    const int64_t row = int64_t{sequence} * r.tokens + token;
    window.x[0] = reads ? fetch_one(source.data, r.type, row * source.stride + channel) : 0;
    if (role != kGate) slot(role, index) = convolves ? window.apply(r.convolution) : to_float(window.x[0], r.type);
    if (role == kGate && index == 0) {
      const Gates::Inputs inputs = gates.fetch(row);
      slot(kGates, 0) = power_of_two(gates.log2_decay(inputs)), slot(kGates, 1) = gates.rate(inputs);
    }
    __syncthreads();
    // Several blocks read these channels' past, which the present may overwrite. So the last to have done so writes.
    if (r.counters && role < kValue && lane == 0) {
      const int64_t key_head = int64_t{sequence} * r.key_heads + head / sharers;
      earlier_readers = count_up(r.counters + key_head * NIBBLE_COUNTERS_PER_KEY_HEAD + warp, sharers);
    }

    // Each row's products with the key and the query; then key by key, query by query, and key by query.
    float query[kColumns], key[kColumns], products[2 * kRows] = {}, lengths[4] = {};
    read_slots(kQuery, lane * kColumns, query), read_slots(kKey, lane * kColumns, key);
#pragma unroll
    for (int j = 0; j < kColumns; ++j) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) {
        products[2 * i] += state.values[i][j] * key[j], products[2 * i + 1] += state.values[i][j] * query[j];
      }
      lengths[0] += key[j] * key[j], lengths[1] += query[j] * query[j], lengths[2] += key[j] * query[j];
    }
    const float by_key = share_sums(products), length = share_sums(lengths);
    const float by_query = __shfl_xor_sync(kAllLanes, by_key, 2), overlap = __shfl_sync(kAllLanes, length, 16);
    const float to_key = key_factor(r, __shfl_sync(kAllLanes, length, 0));
    const float to_query = query_factor(r, __shfl_sync(kAllLanes, length, 8));
    const float decay = slot(kGates, 0);
    if (lane % 4 == 0) {
      const int own = warp * kRows + lane / 4;
      const float value = slot(kValue, own), recalled = r.corrects ? decay * to_key * by_key : 0.0f;
      const float change = slot(kGates, 1) * to_key * (value - recalled);
      slot(kChanges, own) = change;
      slot(kOutputs, own) = to_query * (decay * by_query + change * overlap) + (r.skips ? skip * value : 0.0f);
    }
    __syncthreads();

    if (role == kGate) {
      float outputs[4], squares = 0;
      read_slots(kOutputs, 4 * lane, outputs);
#pragma unroll
      for (int i = 0; i < 4; ++i) squares += outputs[i] * outputs[i];
      float output = slot(kOutputs, index);
      if (normalizes) output *= gain * rsqrtf(__fdividef(sum_over_lanes(squares, 32), r.value_size) + r.norm.epsilon);
      if (finishes) output *= gating(r.norm, to_float(window.x[0], r.type));
      if (is_inside)
        store_float(finishes ? r.norm.output : r.output, r.type, row * r.heads * r.value_size + column, output);
    }
    float changes[kRows];
    read_slots(kChanges, warp * kRows, changes), read_slots(kChanges, warp * kRows + 4, changes + 4);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int j = 0; j < kColumns; ++j) state.values[i][j] = decay * state.values[i][j] + changes[i] * key[j];
    }
  }

  if (r.present) state.write();
  const bool is_last =
      __shfl_sync(kAllLanes, static_cast<float>(earlier_readers + 1 == static_cast<unsigned>(sharers)), 0) != 0;
  if (convolves && r.convolution.present && (role == kValue || is_last)) window.write(r.convolution, sequence, channel);
}

cudaError_t launch_steps(const NibbleRecurrence& r, bool finishes, const Target& target) {
  const uintptr_t addresses = reinterpret_cast<uintptr_t>(r.past) | reinterpret_cast<uintptr_t>(r.present);
  const int64_t blocks = int64_t{r.batch} * r.heads * ceil_div(r.value_size, kSide);
  constexpr int kBytes = kSharedRows * kSide * 4;
  return !r.key_major && r.key_size % kColumns == 0 && addresses % 16 == 0
             ? launch<step_kernel<true>>(target, blocks, kThreads, kBytes, r, finishes)
             : launch<step_kernel<false>>(target, blocks, kThreads, kBytes, r, finishes);
}

}  // namespace stepping

cudaError_t launch_recurrence(const NibbleRecurrence& r, const Target& target) {
  const bool has_norm = r.norm.gate.data;
  const bool finishes = has_norm && !r.records && r.norm.width == r.value_size && r.value_size <= stepping::kSide;
  if (r.convolution.table && !r.counters) NIBBLE_TRY(launch_convolution(r.convolution, target));
  NIBBLE_TRY(r.records ? launch_chunks(r, target) : stepping::launch_steps(r, finishes, target));
  return has_norm && !finishes ? launch_gated_norm(r.norm, target) : cudaSuccess;
}

}  // namespace nibble

NIBBLE_ENTRY(recurrence, NibbleRecurrence, "running a recurrence")
