// The GEMM launch. One loop stands in for every variant; a kernel's name says which launches it may be given.
#ifndef NIBBLE_MOCK_GEMM_H_
#define NIBBLE_MOCK_GEMM_H_

#include <algorithm>
#include <numeric>

#include "rows.h"
#include "weights.h"

namespace mock {

struct Kernel {
  std::string name;
  int tile_rows;
  int type;
  int bits;
  bool is_fp4;
  int smooth_function;  // the only one that an unquantized kernel has
  bool is_quant;
  bool needs_sm90a;
  bool is_faulty;  // it drops a term of each sum

  // A name is FAMILY_ROWSxCHANNELS_SCHEDULE_TYPE_FORM.
  explicit Kernel(const std::string& text) : name(text) {
    auto has = [&](const char* word) { return name.find(word) != std::string::npos; };
    tile_rows = std::atoi(name.c_str() + name.find('_') + 1);
    type = has("_bf16_") ? NIBBLE_BF16 : NIBBLE_F16;
    is_fp4 = has("_fp4");
    bits = has("_int4") || is_fp4 ? 4 : has("_int8") ? 8 : 16;
    smooth_function = has("_gelu") ? NIBBLE_GELU : NIBBLE_SILU;
    is_quant = has("quant_");
    needs_sm90a = has("hopper_");
    const char* faulty = std::getenv("NIBBLE_MOCK_FAULTY_KERNEL");
    is_faulty = faulty && name == faulty;
    bool is_known =
        bits == 16 ? (has("float_") || needs_sm90a) && (has("_silu") || has("_gelu")) : is_quant || needs_sm90a;
    if (!is_known || tile_rows < 1 || !has("f16_")) throw Failure{NIBBLE_FAILED, "no kernel is named " + name};
  }
};

inline void check_grouping(const Kernel& kernel, const NibbleGemm& gemm) {
  const NibbleChoice& choice = gemm.choice;
  if (!choice.logits) {
    REQUIRE(gemm.tiles ? gemm.tile_slots >= 1 : gemm.tile_slots == 0 && gemm.weights.experts == 1);
    REQUIRE(!gemm.input_per_token);
    return;
  }
  check_self_routed(choice);
  REQUIRE(kernel.is_quant && choice.tokens <= kernel.tile_rows && kernel.tile_rows <= NIBBLE_SELF_ROUTED_TOKENS);
  REQUIRE(!gemm.tiles && !gemm.gather && all_experts(choice) == gemm.weights.experts);
  REQUIRE(gemm.rows == count_routes(choice) && gemm.tile_slots == std::min(gemm.rows, gemm.weights.experts));
  // The launch before a layer's first GEMM may be the one that writes the logits.
  REQUIRE(!(gemm.input_per_token && gemm.tiles_ready));
}

inline void check_gemm(const Kernel& kernel, const NibbleGemm& gemm) {
  check_weights(gemm.weights, kernel.bits, kernel.is_fp4);
  int function = gemm.activation.function, per_output = gemm.activation.gated ? 2 : 1;
  REQUIRE(function >= NIBBLE_IDENTITY && function <= NIBBLE_GELU);
  REQUIRE(kernel.bits != 16 || function < NIBBLE_SILU || function == kernel.smooth_function);
  REQUIRE(gemm.rows >= 1 && gemm.rows <= kMaxRows);
  check_grouping(kernel, gemm);
  REQUIRE(gemm.max_tile_rows >= 1 && gemm.max_tile_rows <= kernel.tile_rows);
  REQUIRE(gemm.input_stride % 8 == 0 && round_up(gemm.input_stride, 64) == gemm.weights.depth);
  REQUIRE(gemm.output_type == NIBBLE_F32 || gemm.output_type == kernel.type);
  REQUIRE(round_up(gemm.output_stride * per_output, 16) == gemm.weights.channels);
}

// Comparisons with NaN are false, so it passes through both.
inline float at_most(float value, float limit) { return value > limit ? limit : value; }
inline float at_least(float value, float limit) { return value < limit ? limit : value; }

inline float apply_function(const NibbleActivation& activation, float x) {
  switch (activation.function) {
    case NIBBLE_RELU:
      return at_least(x, 0);
    case NIBBLE_RELU2:
      return at_least(x, 0) * at_least(x, 0);
    case NIBBLE_SILU:
      return x / (1 + std::exp(-activation.alpha * x));
    case NIBBLE_GELU:
      return 0.5f * x * (1 + std::tanh(0.7978845608f * (x + 0.044715f * x * x * x)));
    default:
      return x;
  }
}

inline float activate(const NibbleActivation& activation, const std::vector<float>& sums, int n) {
  if (!activation.gated) return apply_function(activation, sums[n]);
  float gate = apply_function(activation, at_most(sums[2 * n], activation.gate_limit));
  float up = at_least(at_most(sums[2 * n + 1], activation.up_limit), -activation.up_limit);
  return at_most(gate, activation.activated_limit) * (up + activation.beta);
}

// In separate lanes, which the compiler vectorizes.
inline float dot(const float* a, const float* b, int depth) {
  constexpr int kLanes = 16;
  float sums[kLanes] = {};
  for (int k = 0; k < depth; k += kLanes) {
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) sums[lane] += a[k + lane] * b[k + lane];
  }
  return std::accumulate(sums, sums + kLanes, 0.0f);
}

class Gemm {
 public:
  Gemm(Memory& memory, const Kernel& kernel, const NibbleGemm& gemm)
      : memory_(memory),
        kernel_(kernel),
        gemm_(gemm),
        weights_(memory, gemm.weights, kernel.type, kernel.bits, kernel.is_fp4),
        output_(memory, "gemm.output", gemm.output, gemm.output_type, size_t{1} * gemm.rows * gemm.output_stride,
                Aligned::kToElement),
        gather_(memory.view_or_null<uint32_t>("gemm.gather", gemm.gather, gemm.rows)),
        matrix_(size_t{1} * gemm.weights.channels * gemm.weights.depth),
        input_(gemm.weights.depth),
        sums_(gemm.weights.channels) {}

  void run() {
    if (gemm_.choice.logits) return run_self_routed();
    for (const NibbleTile& tile : tiles()) {
      if (tile.rows == 0) continue;
      REQUIRE(tile.rows > 0 && tile.rows <= gemm_.max_tile_rows);
      REQUIRE(tile.expert >= 0 && tile.expert < gemm_.weights.experts);
      REQUIRE(tile.first_row >= 0 && tile.first_row + tile.rows <= gemm_.rows);
      decode(tile.expert);
      for (int row = tile.first_row; row < tile.first_row + tile.rows; ++row) run_row(row);
    }
  }

 private:
  void run_self_routed() {
    std::vector<int32_t> experts = Routes(memory_, gemm_.choice).experts;
    for (int expert = 0; expert < gemm_.weights.experts; ++expert) {
      REQUIRE(std::count(experts.begin(), experts.end(), expert) <= gemm_.max_tile_rows);
      for (int row = 0; row < gemm_.rows; ++row) {
        if (experts[row] != expert) continue;
        decode(expert);
        run_row(row);
      }
    }
  }

  std::vector<NibbleTile> tiles() const {
    if (auto* given = memory_.view_or_null<NibbleTile>("gemm.tiles", gemm_.tiles, gemm_.tile_slots)) {
      return {given, given + gemm_.tile_slots};
    }
    std::vector<NibbleTile> tiles;
    for (int row = 0; row < gemm_.rows; row += kernel_.tile_rows) {
      tiles.push_back({0, row, std::min(kernel_.tile_rows, gemm_.rows - row), 0});
    }
    return tiles;
  }

  void decode(int expert) {
    size_t first_channel = expert * sums_.size();
    if (first_channel == first_channel_) return;
    first_channel_ = first_channel;
    for (size_t n = 0; n < sums_.size(); ++n) weights_.decode(first_channel + n, &matrix_[n * input_.size()]);
  }

  // Both loaders fill `input_`, and return the factor that its sums still need.
  float load_floats(size_t source) {
    size_t stride = gemm_.input_stride;
    Floats input(memory_, "gemm.input", gemm_.input, kernel_.type, (source + 1) * stride);
    const float* scales = memory_.view_or_null<float>("gemm.row_scales", gemm_.row_scales, source + 1);
    for (size_t k = 0; k < stride; ++k) input_[k] = input[source * stride + k];
    return scales ? scales[source] : 1;
  }

  void run_row(size_t row) {
    size_t source = gather_ ? gather_[row] : gemm_.input_per_token ? row / gemm_.choice.top_k : row;
    float scale = load_floats(source);
    if (kernel_.is_faulty) input_[0] = 0;
    for (size_t n = 0; n < sums_.size(); ++n) {
      float sum = dot(input_.data(), &matrix_[n * input_.size()], input_.size()) * scale;
      sums_[n] = sum * weights_.multiplier(first_channel_ + n) + weights_.bias(first_channel_ + n);
    }
    for (int n = 0; n < gemm_.output_stride; ++n) {
      output_.set(row * gemm_.output_stride + n, activate(gemm_.activation, sums_, n));
    }
  }

  Memory& memory_;
  const Kernel& kernel_;
  const NibbleGemm& gemm_;
  Weights weights_;
  Floats output_;
  const uint32_t* gather_;
  size_t first_channel_ = SIZE_MAX;  // of the expert in `matrix_`
  std::vector<float> matrix_;
  std::vector<float> input_;
  std::vector<float> sums_;
};

}  // namespace mock

#endif  // NIBBLE_MOCK_GEMM_H_
