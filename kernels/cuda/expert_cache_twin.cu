// Multiplies few rows by quantized weights with the CPU's own arithmetic: exact integer sums over each run, which are
// scaled and added in f32 from the first run to the last. src/cpu/experts.rs defines every step.
//
// A warp has one strip of one tile. The eight columns of its products are the coarse and the fine codes of the tile's
// four rows, so lane 4g + t ends with both sums of channels 2g and 2g + 1 for row t.
#include "decoder.cuh"
#include "expert_cache_rows.cuh"
#include "strip_order.cuh"

namespace nibble {
namespace twinning {

constexpr int kWarps = 2, kStrip = 16;
// In atoms: how many are on their way to registers, and how many are asked into the L2 cache at a time.
constexpr int kAhead = 3, kSpan = 4 * kAhead;
constexpr uint32_t kEachByte = 0x01010101;
static_assert(NIBBLE_TWIN_TILE_ROWS == 4);

enum class Code { kInt4, kInt8, kFp4InF16, kFp4InBf16 };

// Eight FP4 codes become twice their values, plus this.
constexpr uint32_t kFp4Zero = 16;

// Four plain E2M1 codes. The table's bytes have no sign, so each lookup gives zero for the codes of the other sign.
__device__ __forceinline__ uint32_t doubled(uint32_t codes) {
  constexpr uint32_t kLow = 0x03020100, kHigh = 0x0c080604;
  return kFp4Zero * kEachByte + pick_bytes(kLow, kHigh, codes) - pick_bytes(kLow, kHigh, codes ^ 0x8888);
}

// `kParts` is how many of an atom's pieces have a scale of their own: its two runs, or its four steps.
template <Code kCode, int kParts>
class Walker {
 public:
  __device__ Walker(const NibbleTwin& twin, const NibbleWeights& weights, int64_t strip, int first_row, int rows)
      : twin_(twin), atoms_(twin.weights.depth / kAtom), lane_(threadIdx.x % 32) {
    values_ = static_cast<const uint4*>(weights.values) + strip * atoms_ * kAtomVectors;
    scales_ = static_cast<const uint32_t*>(weights.scales) + strip * weights.groups * (kStrip / 2);
    zeros_ = weights.zeros ? reinterpret_cast<const uint16_t*>(weights.zeros) + strip * weights.groups * (kStrip / 2)
                           : nullptr;
    const auto row = [&](int index) {
      const int own = first_row + min(index, rows - 1);
      return static_cast<const RowAtom*>(twin.scratch) +
             int64_t{twin.gather ? load_early(twin.gather + own) : own} * atoms_;
    };
    column_ = row(lane_ / 8), row_ = row(lane_ % 4);
  }

  __device__ __forceinline__ void prefetch_span(int first) const {
    if (first >= atoms_) return;
    const int end = min(first + kSpan, atoms_), last_group = (end * kAtom - 1) >> twin_.weights.group_shift;
    for (int at = first * kAtomVectors + lane_ * 8; at < end * kAtomVectors; at += 32 * 8) prefetch(values_ + at);
    const int group = min(group_of(first, 0) + 2 * lane_, last_group);
    prefetch(scales_ + group * (kStrip / 2));
    if (zeros_) prefetch(zeros_ + group * (kStrip / 2));
  }

  // `totals` are [channel][coarse or fine].
  __device__ __forceinline__ void run(float (&totals)[4]) const {
    Operands ring[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) ring[i] = fetch(i);
    for (int first = 0; first < atoms_; first += kAhead) {
      if (first % kSpan == 0) prefetch_span(first + kSpan);
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        if (first + i < atoms_) add(ring[i], totals);
        ring[i] = fetch(first + i + kAhead);
      }
    }
  }

 private:
  static constexpr int kHalves = kCode == Code::kInt8 ? 2 : 1, kAtomVectors = 32 * kHalves, kSteps = 4 / kParts;
  static constexpr uint32_t kUsualZero = kCode == Code::kInt4 ? 8 : kCode == Code::kInt8 ? 128 : kFp4Zero;

  // A lane's share of one atom.
  struct Operands {
    uint4 values[kHalves], codes;
    float4 row_scales;
    uint32_t scales[kParts], zeros[kParts];
  };

  __device__ __forceinline__ int group_of(int atom, int part) const {
    return (atom * kAtom + part * kSteps * kStep) >> twin_.weights.group_shift;
  }

  // Past the end it reads the last atom again.
  __device__ __forceinline__ Operands fetch(int index) const {
    const int atom = min(index, atoms_ - 1);
    Operands operands;
#pragma unroll
    for (int i = 0; i < kHalves; ++i) operands.values[i] = load(values_ + atom * kAtomVectors + 32 * i + lane_);
    operands.codes = load(reinterpret_cast<const uint4*>(column_[atom].codes) + lane_ % 8);
    operands.row_scales = load(reinterpret_cast<const float4*>(row_[atom].scales));
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const int at = group_of(atom, part) * (kStrip / 2) + lane_ / 4;
      operands.scales[part] = load(scales_ + at);
      operands.zeros[part] = zeros_ ? load(zeros_ + at) : kUsualZero * 0x0101;
    }
    return operands;
  }

  static __device__ __forceinline__ uint32_t word_of(const uint4& words, int index) {
    return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
  }

  // Each channel's codes of a step, a byte each, in the order of `RowAtom`.
  static __device__ __forceinline__ void unpack(const Operands& operands, int step, uint32_t (&channels)[2]) {
    if constexpr (kCode == Code::kInt4) {
      const uint32_t word = word_of(operands.values[0], step);
      channels[0] = word & 0x0f0f0f0f, channels[1] = word >> 4 & 0x0f0f0f0f;
    } else if constexpr (kCode == Code::kInt8) {
      const uint4& words = operands.values[step / 2];
      const uint32_t low = word_of(words, step % 2 * 2), high = word_of(words, step % 2 * 2 + 1);
      channels[0] = pick_bytes(low, high, 0x5140), channels[1] = pick_bytes(low, high, 0x7362);
    } else {
      const uint32_t word = move_fp4_bits<false>(word_of(operands.values[0], step), kCode == Code::kFp4InBf16);
      const uint32_t low = doubled(word), high = doubled(word >> 16);
      channels[0] = pick_bytes(low, high, 0x6420), channels[1] = pick_bytes(low, high, 0x7531);
    }
  }

  // FP4's are prescaled, which this undoes.
  __device__ __forceinline__ float widen_scale(uint32_t bits) const {
    if constexpr (kCode == Code::kFp4InF16) return __fmul_rn(to_float(bits, NIBBLE_F16), 0x1p-14f);
    if constexpr (kCode == Code::kFp4InBf16) return __fmul_rn(to_float(bits, NIBBLE_BF16), 0x1p-126f);
    return twin_.coding.type == NIBBLE_F16 ? to_float(bits, NIBBLE_F16) : to_float(bits, NIBBLE_BF16);
  }

  __device__ __forceinline__ void add(const Operands& operands, float (&totals)[4]) const {
    const float4& four = operands.row_scales;
    const float row_scales[2][2] = {{four.x, four.y}, {four.z, four.w}};
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const uint32_t zeros[] = {pick_bytes(operands.zeros[part], 0, 0x0000),
                                pick_bytes(operands.zeros[part], 0, 0x1111)};
      int32_t sums[4] = {}, offsets[4] = {};
#pragma unroll
      for (int step = part * kSteps; step < (part + 1) * kSteps; ++step) {
        uint32_t channels[2];
        unpack(operands, step, channels);
        multiply_add_bytes(sums, channels, word_of(operands.codes, step));
        multiply_add_bytes(offsets, zeros, word_of(operands.codes, step));
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float scale = widen_scale(operands.scales[part] >> i / 2 * 16 & 0xffff);
        totals[i] = __fmaf_rn(__fmul_rn(sums[i] - offsets[i], row_scales[part * 2 / kParts][i % 2]), scale, totals[i]);
      }
    }
  }

  const NibbleTwin& twin_;
  const int atoms_, lane_;
  const uint4* values_;
  const uint32_t* scales_;
  const uint16_t* zeros_;
  const RowAtom* column_;  // whose codes this lane feeds
  const RowAtom* row_;     // whose sums it gets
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
__global__ void __launch_bounds__(kWarps * 32) product_kernel(const __grid_constant__ NibbleTwin twin) {
  const int strips = twin.weights.channels / kStrip, blocks_per_tile = ceil_div(strips, kWarps);
  const int own = blockIdx.x % blocks_per_tile * kWarps + threadIdx.x / 32, g = threadIdx.x % 32 / 4,
            t = threadIdx.x % 4;
  const int slot = blockIdx.x / blocks_per_tile;
  const NibbleTile* tile = twin.tiles.tiles + slot;
  const int expert = load_early(&tile->expert), first_row = load_early(&tile->first_row),
            rows = load_early(&tile->rows);
  const int place = load_early(twin.tiles.places + expert) - twin.tiles.host_places;
  if (rows == 0 || (place < 0 && !twin.fetched.values) || own >= strips) return follow_previous();
  const NibbleWeights& weights = place < 0 ? twin.fetched : twin.weights;
  const int64_t strip = int64_t{place < 0 ? slot : place} * strips + own;
  const Walker<kCode, kParts> walker(twin, weights, strip, first_row, rows);
  walker.prefetch_span(0);
  prefetch(weights.multipliers + strip * kStrip);
  if (weights.biases) prefetch(weights.biases + strip * kStrip);
  follow_previous();
  float totals[4] = {};
  walker.run(totals);
  if (t < rows) finish(twin, weights, totals, strip * (kStrip / 2) + g, own * kStrip + 2 * g, first_row + t);
}

template <Code kCode>
cudaError_t launch_product(const NibbleTwin& twin, const Target& target) {
  const int64_t blocks = int64_t{twin.tiles.tile_slots} * ceil_div(twin.weights.channels / kStrip, kWarps);
  if (twin.weights.group_shift == 4) return launch<product_kernel<kCode, 4>>(target, blocks, kWarps * 32, 0, twin);
  return launch<product_kernel<kCode, 2>>(target, blocks, kWarps * 32, 0, twin);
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
