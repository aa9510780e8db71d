// The recurrence, token by token. A block holds up to 128 values' rows of one head's state in its registers.
//
// For a decode step it also runs the convolution before it and the norm after it, and has read all but the token's own
// inputs by the time that the previous launch ends.
#include "decoder.cuh"
#include "recurrent_inputs.cuh"
#include "recurrent_tile.cuh"

namespace nibble {
namespace stepping {

constexpr int kThreads = kRoles * kSide;

// Shared memory has a row of floats for the query, the key and the value, and then these.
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

// Leaves each of a warp's rows' change and output in shared memory.
template <bool kPlain, int kRows>
__device__ __forceinline__ void answer(const NibbleRecurrence& r, const Tile<kPlain, kRows>& state,
                                       const float (&key)[kColumns], float decay, float skip) {
  // Each row's products with the key and the query; then key by key, query by query, and key by query.
  float query[kColumns], products[2 * kRows] = {}, lengths[4] = {};
  read_slots(kQuery, state.column, query);
#pragma unroll
  for (int j = 0; j < kColumns; ++j) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      products[2 * i] += state.values[i][j] * key[j], products[2 * i + 1] += state.values[i][j] * query[j];
    }
    lengths[0] += key[j] * key[j], lengths[1] += query[j] * query[j], lengths[2] += key[j] * query[j];
  }
  constexpr int kRowLanes = 32 / kRows;
  const int row = threadIdx.x / kRowLanes;
  const float value = slot(kValue, row), rate = slot(kGates, 1);
  const float by_key = share_sums(products), length = share_sums(lengths);
  const float by_query = __shfl_xor_sync(kAllLanes, by_key, kRowLanes / 2),
              overlap = __shfl_sync(kAllLanes, length, 16);
  const float key_squares = __shfl_sync(kAllLanes, length, 0), query_squares = __shfl_sync(kAllLanes, length, 8);
  if (threadIdx.x % kRowLanes != 0) return;
  const float to_key = key_factor(r, key_squares), to_query = query_factor(r, query_squares);
  const float change = rate * to_key * (value - (r.corrects ? decay * to_key * by_key : 0.0f));
  slot(kChanges, row) = change;
  slot(kOutputs, row) = to_query * (decay * by_query + change * overlap) + skip * value;
}

// What the norm multiplies the outputs by, before its gain.
template <int kValues>
__device__ __forceinline__ float norm_factor(const NibbleRecurrence& r) {
  float outputs[4] = {}, squares = 0;
  if (threadIdx.x % 32 * 4 < kValues) read_slots(kOutputs, threadIdx.x % 32 * 4, outputs);
#pragma unroll
  for (int i = 0; i < 4; ++i) squares += outputs[i] * outputs[i];
  return rsqrtf(__fdividef(sum_over_lanes(squares, 32), r.value_size) + r.norm.epsilon);
}

// Zeroes a block's `values` in every `batch`th row from `first` on.
template <int kType>
__device__ __forceinline__ void clear_padding(const NibbleRecurrence& r, void* output, int64_t first, int column,
                                              int values) {
  if (static_cast<int>(threadIdx.x % kSide) >= values) return;
  for (int64_t row = first + int64_t{r.batch} * (threadIdx.x / kSide); row < r.tokens;
       row += int64_t{r.batch} * kRoles) {
    store_float(output, kType, row * (r.heads * r.value_size) + column + threadIdx.x % kSide, 0.0f);
  }
}

// A multiprocessor has room for so few blocks that memory would rest while they compute. So each fetches the state of a
// later one into the L2 cache, where that is large.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
constexpr bool kPrefetches = false;
#else
constexpr bool kPrefetches = true;
#endif

__device__ __forceinline__ void prefetch_state(const NibbleRecurrence& r, int64_t slot, int head, int first_value) {
  const int at = first_value * r.key_size + threadIdx.x * 32, size = r.value_size * r.key_size;
  if (slot >= 0 && at < size) prefetch(r.past, NIBBLE_F32, (slot * r.heads + head) * size + at);
}

// `finishes` says that a block holds one whole group of the norm, and so runs it. If `kOnce`, it takes at most one
// token. With fewer `kRows` than a Vec has, a block holds all of a head's values.
template <int kType, bool kPlain, bool kOnce, int kRows>
__global__ void __launch_bounds__(kThreads, kVecSize / kRows)
    step_kernel(const __grid_constant__ NibbleRecurrence r, const __grid_constant__ Inputs inputs, bool finishes) {
  constexpr int kValues = kThreads / 32 * kRows;
  const unsigned role = threadIdx.x / kSide, index = threadIdx.x % kSide, warp = threadIdx.x / 32;
  const unsigned slices = ceil_div(r.value_size, kSide), any_head = slices > 1 ? blockIdx.x / slices : blockIdx.x;
  const int first_value = (blockIdx.x - any_head * slices) * kSide;
  const unsigned number = r.batch > 1 ? any_head / r.heads : 0, head = any_head - number * r.heads;
  if (!r.past_is_older) follow_previous();
  const Sequence sequence = sequence_at(r, number);
  // In a decode step this gives the rows of padding to the sequences without a token.
  const int64_t padding = int64_t{padding_of(r)} + (r.batch - 1 - number);
  const bool has_later =
      kPrefetches && kPlain && kOnce && inputs.ahead > 0 && number + inputs.ahead < static_cast<unsigned>(r.batch);
  const int later_slot = has_later ? slot_of(r, number + inputs.ahead, 0) : -1;
  const bool is_idle = sequence.tokens > inputs.most_tokens || (sequence.tokens == 0 && sequence.target < 0);
  if (padding < r.tokens || is_idle) {
    follow_previous();
    clear_padding<kType>(r, finishes ? r.norm.output : r.output, padding, head * r.value_size + first_value,
                         r.value_size - first_value);
    if (is_idle) return;
  }
  Tile<kPlain, kRows> state(r, sequence, head, first_value + warp * kRows, threadIdx.x % 32 * kColumns);
  const bool has_past = r.past && sequence.source >= 0;
  if (kPlain && has_past) state.read();

  const Input& input = inputs.roles[role];
  const unsigned any_group = any_head / input.sharers;
  const int own = index + (role < kValue ? 0 : first_value),
            column = (any_group - number * input.groups) * input.size + own;
  const bool is_inside = own < input.size, convolves = is_inside && input.first_channel >= 0;
  Window<kType> window;
  if (convolves) window.read(r.convolution, inputs, sequence.source, input.first_channel + column);
  const bool normalizes = finishes && r.norm.gain, makes_gate = role == kGate && index < 64;
  const uint32_t gain = normalizes && role == kGate && is_inside ? fetch_early(r.norm.gain, kType, index) : 0;
  const uint32_t skip = r.skips ? fetch_early(r.skips, kType, head) : 0;
  const Gates gates(r, head);
  const int tokens = sequence.tokens;
  const int64_t first_row = sequence.first_row;
  Cursor cursor(input, is_inside, kType, first_row, column);
  Cursor gate_cursor(inputs.gates[warp % 2], makes_gate, r.gate_type, first_row, head * inputs.gates[warp % 2].size);
  if (!kPlain && has_past) state.read();
  follow_previous();

  // Several blocks read the past of a query's and a key's channels, which the present may overwrite. They count
  // themselves once they have it, and the last one writes.
  uint32_t earlier_readers = 0, next = 0, next_gate = 0;
  if (tokens > 0) next = cursor.fetch(), next_gate = gate_cursor.fetch();
  prefetch_state(r, later_slot, head, first_value);
#pragma unroll 1
  for (int token = 0; token < tokens; ++token) {
    const float x = convolves ? window.apply(r.convolution, next) : to_float(next, kType);
    if (role != kGate) slot(role, index) = x;
    if (makes_gate) {
      const float gate = warp % 2 ? gates.rate(next_gate) : power_of_two(gates.log2_decay(next_gate));
      if (index % 32 == 0) slot(kGates, warp % 2) = gate;
    }
    if (!kOnce && token + 1 < tokens) next = cursor.fetch(), next_gate = gate_cursor.fetch();
    __syncthreads();
    if (r.counters && role < kValue && index % 32 == 0) {
      earlier_readers = count_up(r.counters + int64_t{any_group} * NIBBLE_COUNTERS_PER_KEY_HEAD + warp, input.sharers);
    }
    float key[kColumns], changes[kRows];
    read_slots(kKey, state.column, key);
    const float decay = slot(kGates, 0);
    answer(r, state, key, decay, to_float(skip, kType));
    __syncthreads();
    if (role == kGate) {
      float output = index < kValues ? slot(kOutputs, index) : 0.0f;
      if (normalizes) output *= to_float(gain, kType) * norm_factor<kValues>(r);
      if (finishes) output *= gating(r.norm, x);
      const int64_t at = (first_row + token) * (r.heads * r.value_size) + column;
      if (is_inside) store_float(finishes ? r.norm.output : r.output, kType, at, output);
    }
#pragma unroll
    for (int i = 0; i < kRows; i += 4) read_slots(kChanges, warp * kRows + i, changes + i);
    state.update(decay, changes, key);
    if (kOnce) break;
  }

  if (sequence.target < 0) return;
  if (r.present) state.write();
  // Any earlier use of the count would wait for it.
  earlier_readers = __float_as_uint(__shfl_sync(kAllLanes, __uint_as_float(earlier_readers), 0));
  const bool is_last = tokens == 0 || static_cast<int>(earlier_readers) == input.sharers - 1;
  if (convolves && r.convolution.present && is_last) window.write(r.convolution, inputs, sequence.target, tokens > 0);
}

template <int kType, bool kPlain, bool kOnce, int kRows>
cudaError_t launch_form(const Target& target, int64_t blocks, const NibbleRecurrence& r, const Inputs& inputs,
                        bool finishes) {
  return launch<step_kernel<kType, kPlain, kOnce, kRows>>(target, blocks, kThreads, kSharedRows * kSide * 4, r, inputs,
                                                          finishes);
}

cudaError_t launch_steps(const NibbleRecurrence& r, bool finishes, const Target& target) {
  const uintptr_t addresses = reinterpret_cast<uintptr_t>(r.past) | reinterpret_cast<uintptr_t>(r.present);
  const int64_t blocks = int64_t{r.batch} * r.heads * ceil_div(r.value_size, kSide);
  const bool is_plain = !r.key_major && r.key_size % kColumns == 0 && addresses % 16 == 0;
  const Inputs inputs(r, finishes);
  return with_type(r.type, [&](auto type) {
    constexpr int kType = decltype(type)::value;
    const auto run = [&](auto launcher) { return launcher(target, blocks, r, inputs, finishes); };
    if (!is_plain) return run(launch_form<kType, false, false, kVecSize>);
    if (inputs.most_tokens > 1) return run(launch_form<kType, true, false, kVecSize>);
    return r.value_size <= kSide / 2 ? run(launch_form<kType, true, true, kVecSize / 2>)
                                     : run(launch_form<kType, true, true, kVecSize>);
  });
}

}  // namespace stepping

cudaError_t launch_recurrence(const NibbleRecurrence& r, const Target& target) {
  const bool has_norm = r.norm.gate.data;
  const bool finishes = has_norm && !r.records && r.norm.width == r.value_size && r.value_size <= stepping::kSide;
  if (r.convolution.table && (!r.counters || r.records)) {
    NIBBLE_TRY(launch_convolution(r.convolution, target, r.counters ? 2 : 0));
  }
  if (!r.records || r.packing.cumulative) NIBBLE_TRY(stepping::launch_steps(r, finishes, target));
  if (r.records) NIBBLE_TRY(launch_chunks(r, target));
  return has_norm && !finishes ? launch_gated_norm(r.norm, target) : cudaSuccess;
}

}  // namespace nibble

NIBBLE_ENTRY(recurrence, NibbleRecurrence, "running a recurrence")
