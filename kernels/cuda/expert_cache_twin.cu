// Multiplies few rows by quantized weights with the CPU's own arithmetic: exact integer sums over each run, which are
// scaled and added in f32 from the first run to the last. src/cpu/experts.rs defines every step.
//
// A block has one strip of one tile. Its warps multiply a batch of atoms each, all at once, and then take turns to add.
// The eight columns of a product are the coarse and the fine codes of the tile's four rows, so lane 4g + t has both
// sums of channels 2g and 2g + 1 for row t.
#include "decoder.cuh"
#include "expert_cache_rows.cuh"
#include "strip_order.cuh"

namespace nibble {
namespace twinning {

constexpr int kWarps = 4, kStrip = 16;
// In atoms.
constexpr int kBatch = 3, kRound = kWarps * kBatch;
static_assert(NIBBLE_TWIN_TILE_ROWS == 4);

enum class Code { kInt4, kInt8, kFp4InF16, kFp4InBf16 };

// Two channels' weights of a step, a byte each and in the order of `RowAtom`, as a difference of unsigned numbers.
struct Step {
  uint32_t plus[2], minus[2];
};

// FP4 values are doubled, which makes them integers.
template <bool kBfloat>
__device__ __forceinline__ Step unpack_fp4(uint32_t word) {
  // The second, fourth, first and third code of each half, so that each channel has a byte. In f16 few bits then move.
  const uint32_t plain = kBfloat ? move_codes<false>(word, {12, 14, 15, 13}, {3, 0, 6, 9})
                                 : move_codes<false>(word, {7, 0, 15, 8}, {1, 4, 9, 12});
  // No byte of this table has a sign, so a negative code picks zero.
  const auto positive = [](uint32_t codes) { return pick_bytes(0x03020100, 0x0c080604, codes); };
  const uint32_t even = pick_bytes(plain, 0, 0x31), odd = pick_bytes(plain, 0, 0x20);
  return {{positive(even), positive(odd)}, {positive(even ^ 0x8888), positive(odd ^ 0x8888)}};
}

// `kParts` is how many of an atom's pieces have a scale of their own: its two runs, or its four steps.
template <Code kCode, int kParts>
class Walker {
 public:
  __device__ Walker(const NibbleTwin& twin, const NibbleWeights& weights, int64_t strip, int first_row, int rows)
      : twin_(twin), atoms_(twin.weights.depth / kAtom), warp_(threadIdx.x / 32), lane_(threadIdx.x % 32) {
    const int64_t pair = strip * weights.groups * (kStrip / 2) + lane_ / 4;
    values_ = settled(static_cast<const uint4*>(weights.values) + strip * atoms_ * kAtomVectors + lane_);
    scales_ = settled(static_cast<const uint32_t*>(weights.scales) + pair);
    zeros_ = weights.zeros ? settled(reinterpret_cast<const uint16_t*>(weights.zeros) + pair) : nullptr;
    const auto row = [&](int index) {
      const int own = first_row + min(index, rows - 1), source = twin.gather ? load_early(twin.gather + own) : own;
      return static_cast<const RowAtom*>(twin.scratch) + int64_t{source} * atoms_;
    };
    codes_ = settled(reinterpret_cast<const uint4*>(row(lane_ / 8)->codes) + lane_ % 8);
    row_scales_ = settled(reinterpret_cast<const float4*>(row(lane_ % 4)->scales));
  }

  // Asks for this warp's weights of the round that begins at `round`.
  __device__ __forceinline__ void prefetch_batch(int round) const {
    const int first = round + warp_ * kBatch, end = min(first + kBatch, atoms_);
    if (first >= end) return;
    // A line has eight vectors.
    prefetch(values_ - lane_ + min(first * kAtomVectors + lane_ * 8, end * kAtomVectors - 8));
    const uint32_t group = min(group_of(first, 0) + lane_ % 4 * 4, group_of(end - 1, kParts - 1));
    prefetch(scales_ + group * (kStrip / 2));
    if (!kIsFp4 && zeros_) prefetch(zeros_ + group * (kStrip / 2));
  }

  // Gives every warp the totals, as [channel][coarse or fine].
  __device__ __forceinline__ float4 run() const {
    float4& totals = shared<float4>(lane_ * sizeof(float4));
    if (warp_ == 0) totals = {};
    for (int round = 0; round < atoms_; round += kRound) {
      const int first = round + warp_ * kBatch;
      Terms terms[kBatch];
      if (first < atoms_) {
        Operands operands[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) operands[i] = fetch(min(first + i, atoms_ - 1));
        prefetch_batch(round + kRound);
#pragma unroll
        for (int i = 0; i < kBatch; ++i) terms[i] = multiply(operands[i]);
      }
      for (int turn = 0; turn < kWarps; ++turn) {
        if (turn == warp_ && first < atoms_) totals = add(terms, atoms_ - first, totals);
        __syncthreads();
      }
    }
    return totals;
  }

 private:
  static constexpr int kHalves = kCode == Code::kInt8 ? 2 : 1, kAtomVectors = 32 * kHalves, kSteps = 4 / kParts;
  static constexpr bool kIsFp4 = kCode == Code::kFp4InF16 || kCode == Code::kFp4InBf16;
  static constexpr uint32_t kUsualZeros = kCode == Code::kInt4 ? 0x0808 : 0x8080;

  // A lane's share of one atom.
  struct Operands {
    uint4 values[kHalves], codes;
    float4 row_scales;
    uint32_t scales[kParts], zeros[kParts];
  };

  // What one atom adds to a lane's totals. A scale is a channel's.
  struct Terms {
    float products[kParts][4], scales[kParts][2];
  };

  __device__ __forceinline__ uint32_t group_of(uint32_t atom, int part) const {
    return (atom * kAtom + part * kSteps * kStep) >> twin_.weights.group_shift;
  }

  __device__ __forceinline__ Operands fetch(uint32_t atom) const {
    constexpr int kRowVectors = sizeof(RowAtom) / sizeof(uint4);
    Operands operands;
#pragma unroll
    for (int i = 0; i < kHalves; ++i) operands.values[i] = load(values_ + atom * kAtomVectors + 32 * i);
    operands.codes = load(codes_ + atom * kRowVectors);
    operands.row_scales = load(row_scales_ + atom * kRowVectors);
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const uint32_t at = group_of(atom, part) * (kStrip / 2);
      operands.scales[part] = load(scales_ + at);
      operands.zeros[part] = !kIsFp4 && zeros_ ? load(zeros_ + at) : kUsualZeros;
    }
    return operands;
  }

  static __device__ __forceinline__ uint32_t word_of(const uint4& words, int index) {
    return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
  }

  static __device__ __forceinline__ Step unpack(const Operands& operands, int step) {
    if constexpr (kIsFp4) return unpack_fp4<kCode == Code::kFp4InBf16>(word_of(operands.values[0], step));
    const uint32_t both = operands.zeros[step / kSteps], even = pick_bytes(both, 0, 0),
                   odd = pick_bytes(both, 0, 0x1111);
    if constexpr (kCode == Code::kInt4) {
      const uint32_t word = word_of(operands.values[0], step);
      return {{word & 0x0f0f0f0f, word >> 4 & 0x0f0f0f0f}, {even, odd}};
    }
    const uint4& words = operands.values[step / 2 % kHalves];
    const uint32_t low = word_of(words, step % 2 * 2), high = word_of(words, step % 2 * 2 + 1);
    return {{pick_bytes(low, high, 0x5140), pick_bytes(low, high, 0x7362)}, {even, odd}};
  }

  // FP4's are prescaled, which this undoes.
  __device__ __forceinline__ float widen_scale(uint32_t bits) const {
    if constexpr (kCode == Code::kFp4InF16) return __fmul_rn(to_float(bits, NIBBLE_F16), 0x1p-14f);
    if constexpr (kCode == Code::kFp4InBf16) return __fmul_rn(to_float(bits, NIBBLE_BF16), 0x1p-126f);
    return twin_.coding.type == NIBBLE_F16 ? to_float(bits, NIBBLE_F16) : to_float(bits, NIBBLE_BF16);
  }

  __device__ __forceinline__ Terms multiply(const Operands& operands) const {
    Terms terms;
    const float4& four = operands.row_scales;
    const float row_scales[2][2] = {{four.x, four.y}, {four.z, four.w}};
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      int32_t plus[4] = {}, minus[4] = {};
#pragma unroll
      for (int step = part * kSteps; step < (part + 1) * kSteps; ++step) {
        const Step weights = unpack(operands, step);
        multiply_add_bytes(plus, weights.plus, word_of(operands.codes, step));
        multiply_add_bytes(minus, weights.minus, word_of(operands.codes, step));
      }
#pragma unroll
      for (int i = 0; i < 4; ++i)
        terms.products[part][i] = __fmul_rn(plus[i] - minus[i], row_scales[part * 2 / kParts][i % 2]);
#pragma unroll
      for (int i = 0; i < 2; ++i) terms.scales[part][i] = widen_scale(operands.scales[part] >> i * 16 & 0xffff);
    }
    return terms;
  }

  // Takes the first `count` of the terms, or all.
  static __device__ __forceinline__ float4 add(const Terms (&terms)[kBatch], int count, float4 totals) {
    float sums[4] = {totals.x, totals.y, totals.z, totals.w};
#pragma unroll
    for (int atom = 0; atom < kBatch; ++atom) {
      if (atom == count) break;
#pragma unroll
      for (int i = 0; i < 4 * kParts; ++i)
        sums[i % 4] = __fmaf_rn(terms[atom].products[i / 4][i % 4], terms[atom].scales[i / 4][i % 4 / 2], sums[i % 4]);
    }
    return {sums[0], sums[1], sums[2], sums[3]};
  }

  const NibbleTwin& twin_;
  const int atoms_, warp_, lane_;
  // Each is this lane's, in the first atom.
  const uint4* values_;
  const uint32_t* scales_;
  const uint16_t* zeros_;
  const uint4* codes_;        // of the row that it feeds
  const float4* row_scales_;  // of the row whose sums it gets
};

// `pair` counts through all experts' channels, in twos, and `first` is the first of the two within its expert.
__device__ __forceinline__ void finish(const NibbleTwin& twin, const NibbleWeights& weights, const float (&totals)[4],
                                       int64_t pair, int first, int row) {
  exact::Real sums[2] = {0, 0};
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    sums[i] = twin.is_coarse ? totals[2 * i] : exact::Real(totals[2 * i]) + totals[2 * i + 1];
    sums[i] = sums[i] * __fmul_rn(load(weights.multipliers + 2 * pair + i), twin.coding.is_fp4 ? 0.5f : 1);
    if (weights.biases) sums[i] = sums[i] + load(weights.biases + 2 * pair + i);
  }
  const auto write = [&](int column, exact::Real value) {
    float* const to = twin.output + int64_t{row} * twin.output_stride + column;
    if (column < twin.output_stride) store(to, column < twin.output_width ? value.value : 0);
  };
  if (twin.activation.gated) return write(first / 2, exact::apply(twin.activation, sums[0], sums[1]));
#pragma unroll
  for (int i = 0; i < 2; ++i) write(first + i, exact::apply(twin.activation, sums[i]));
}

// All but the quantized rows is older than the previous launch.
template <Code kCode, int kParts>
__global__ void __launch_bounds__(kWarps * 32, kParts == 2 ? 6 : 4)
    product_kernel(const __grid_constant__ NibbleTwin twin) {
  const int strips = twin.weights.channels / kStrip, slot = blockIdx.x / strips, own = blockIdx.x % strips;
  const int g = threadIdx.x / 4, t = threadIdx.x % 4;
  const NibbleTile* tile = twin.tiles.tiles + slot;
  const int expert = load_early(&tile->expert), first_row = load_early(&tile->first_row),
            rows = load_early(&tile->rows);
  const int place = load_early(twin.tiles.places + expert) - twin.tiles.host_places;
  const NibbleWeights& weights = place < 0 ? twin.fetched : twin.weights;
  if (rows == 0 || own * kStrip >= weights.channels) return follow_previous();
  const int64_t strip = int64_t{place < 0 ? slot : place} * (weights.channels / kStrip) + own;
  const Walker<kCode, kParts> walker(twin, weights, strip, first_row, rows);
  walker.prefetch_batch(0);
  prefetch(weights.multipliers + strip * kStrip);
  if (weights.biases) prefetch(weights.biases + strip * kStrip);
  follow_previous();
  const float4 totals = walker.run();
  if (threadIdx.x >= 32 || t >= rows) return;
  finish(twin, weights, {totals.x, totals.y, totals.z, totals.w}, strip * (kStrip / 2) + g, own * kStrip + 2 * g,
         first_row + t);
}

template <Code kCode>
cudaError_t launch_product(const NibbleTwin& twin, const Target& target) {
  const int64_t blocks = int64_t{twin.tiles.tile_slots} * (twin.weights.channels / kStrip);
  constexpr int kThreads = kWarps * 32, kBytes = 32 * sizeof(float4);
  if (twin.weights.group_shift == 4) return launch<product_kernel<kCode, 4>>(target, blocks, kThreads, kBytes, twin);
  return launch<product_kernel<kCode, 2>>(target, blocks, kThreads, kBytes, twin);
}

}  // namespace twinning

cudaError_t launch_twin(const NibbleTwin& twin, const Target& target) {
  using namespace twinning;
  const int64_t blocks = ceil_div(int64_t{twin.input_rows} * (twin.weights.depth / 4), kQuantizeThreads);
  NIBBLE_TRY(launch<quantize_kernel>(target, blocks, kQuantizeThreads, 0, twin));
  if (twin.coding.bits == 8) return launch_product<Code::kInt8>(twin, target);
  if (!twin.coding.is_fp4) return launch_product<Code::kInt4>(twin, target);
  return twin.coding.type == NIBBLE_F16 ? launch_product<Code::kFp4InF16>(twin, target)
                                        : launch_product<Code::kFp4InBf16>(twin, target);
}

}  // namespace nibble

NIBBLE_ENTRY(twin, NibbleTwin, "computing cached experts")
