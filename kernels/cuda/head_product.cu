// Each head times a matrix of its own. A warp takes a tile of one head, and reads its operands straight into the
// tensor cores' fragments: a sum does not depend on the order of the depths, so each lane's may be eight neighbours.
#include "decoder.cuh"
#include "vec.cuh"

namespace nibble {
namespace head_product {

constexpr int kWarps = 4, kStep = 4 * kVecSize;

template <int kType>
__device__ __forceinline__ Vec operand(Vec vec) {
  if constexpr (kType == NIBBLE_F32) {
#pragma unroll
    for (uint32_t& word : vec.words) word = to_tf32(__uint_as_float(word));
  }
  return vec;
}

// The tile is kDown by kAcross products of 16 tokens and 8 columns. The operands of kSteps steps are in flight at once.
template <int kType, int kDown, int kAcross, int kSteps>
__global__ void __launch_bounds__(kWarps * 32) head_product_kernel(const __grid_constant__ NibbleHeadProduct product) {
  const int lane = threadIdx.x % 32, group = lane / 4, part = lane % 4;
  const int line = ceil_div(product.depth, NIBBLE_HEAD_PADDING) * NIBBLE_HEAD_PADDING;
  const int lines = ceil_div(product.width, NIBBLE_HEAD_PADDING) * NIBBLE_HEAD_PADDING;
  const int across = lines / (8 * kAcross);
  const int64_t tile = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  const int64_t first_token = tile / across / product.heads * 16 * kDown;
  const int head = tile / across % product.heads, first_column = tile % across * 8 * kAcross;
  const int64_t weights_at = (int64_t{head} * lines + first_column + group) * line + part * kVecSize;
  if (kAcross == 1) {
    for (int depth = 0; depth < line; depth += kStep) prefetch(product.weights, kType, weights_at + depth);
  }
  follow_previous();
  if (first_token >= product.tokens) return;

  float sums[kDown][kAcross][4] = {};
  for (int start = 0; start < line; start += kSteps * kStep) {
    Vec inputs[kSteps][2 * kDown], weights[kSteps][kAcross];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int depth = start + step * kStep, own = depth + part * kVecSize;
#pragma unroll
      for (int i = 0; i < 2 * kDown; ++i) {
        const int64_t token = first_token + 8 * i + group, at = (token * product.heads + head) * product.input_stride;
        const bool exists = token < product.tokens && own < product.depth;
        inputs[step][i] = exists ? fetch(product.input, kType, at + own, vec_count(product.depth - own)) : Vec{};
      }
#pragma unroll
      for (int j = 0; j < kAcross; ++j) {
        weights[step][j] =
            depth < line ? fetch(product.weights, kType, weights_at + int64_t{8 * j} * line + depth) : Vec{};
      }
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int i = 0; i < kDown; ++i) {
        const Vec upper = operand<kType>(inputs[step][2 * i]), lower = operand<kType>(inputs[step][2 * i + 1]);
#pragma unroll
        for (int j = 0; j < kAcross; ++j) {
          const Vec right = operand<kType>(weights[step][j]);
#pragma unroll
          for (int w = 0; w < 2 * bytes_of(kType); w += 2) {
            const uint32_t left[4] = {upper.words[w], lower.words[w], upper.words[w + 1], lower.words[w + 1]};
            multiply_add<kType>(sums[i][j], left, right.words[w], right.words[w + 1]);
          }
        }
      }
    }
  }
#pragma unroll
  for (int i = 0; i < 2 * kDown; ++i) {
    const int64_t token = first_token + 8 * i + group, row_at = (token * product.heads + head) * product.width;
#pragma unroll
    for (int j = 0; j < kAcross; ++j) {
      const int column = first_column + 8 * j + 2 * part;
      const float* const pair = sums[i / 2][j] + i % 2 * 2;
      if (token >= product.tokens || column >= product.width) continue;
      char* const to = static_cast<char*>(product.output) + (row_at + column) * bytes_of(kType);
      if (kType != NIBBLE_F32 && column + 1 < product.width && reinterpret_cast<uintptr_t>(to) % 4 == 0) {
        store(reinterpret_cast<uint32_t*>(to), to_pair(pair[0], pair[1], kType));
        continue;
      }
      store_float(to, kType, 0, pair[0]);
      if (column + 1 < product.width) store_float(to, kType, 1, pair[1]);
    }
  }
}

template <int kType, int kDown, int kAcross, int kSteps>
cudaError_t launch_tiles(const NibbleHeadProduct& product, const Target& target) {
  const int across = ceil_div(product.width, NIBBLE_HEAD_PADDING) * NIBBLE_HEAD_PADDING / (8 * kAcross);
  const int64_t tiles = ceil_div(int64_t{product.tokens}, 16 * kDown) * product.heads * across;
  return launch<head_product_kernel<kType, kDown, kAcross, kSteps>>(target, ceil_div(tiles, kWarps), kWarps * 32, 0,
                                                                    product);
}

}  // namespace head_product

cudaError_t launch_head_product(const NibbleHeadProduct& product, const Target& target) {
  using namespace head_product;
  return with_type(product.type, [&](auto type) {
    constexpr int kType = decltype(type)::value;
    constexpr int kPerWord = 4 / bytes_of(kType);
    return product.tokens <= 32 ? launch_tiles<kType, 1, 1, 4 * kPerWord>(product, target)
                                : launch_tiles<kType, 2, 4 * kPerWord, 1>(product, target);
  });
}

}  // namespace nibble

NIBBLE_ENTRY(head_product, NibbleHeadProduct, "multiplying heads by their matrices")
