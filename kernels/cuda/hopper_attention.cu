// Attention for prompts on Hopper: 16-bit, without a soft cap. A block takes a tile of the queries that read one key
// head. A few warps have TMA fill a ring of stages with keys and values, and each other warpgroup has 64 of the rows.
// Of the widest heads a warpgroup's registers hold only half the sums, so two take the same rows, and compute the same
// scores.
#include <numeric>

#include "hopper_attention.cuh"
#include "hopper_attention_cache.cuh"
#include "row_loader.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "hopper_attention_rows.cuh"
#endif

namespace nibble::attending {

template <int kElementType, int kHeadSize>
struct HopperShape {
  static constexpr int kType = kElementType, kHeadDim = kHeadSize;
  // A head of 64 has as much softmax as products, so it takes a third warpgroup to keep the tensor cores busy.
  static constexpr int kGroups = kHeadDim == 64 ? 3 : 2, kThreads = 128 * (kGroups + 1);
  static constexpr int kColumnGroups = kHeadDim > 256 ? 2 : 1, kRows = 64 * kGroups / kColumnGroups;
  static constexpr int kKeys = kHeadDim <= 128   ? 128
                               : kHeadDim == 256 ? 80
                               : kHeadDim == 512 ? 64
                                                 : 32,
                       kStages = kHeadDim == 64    ? 8
                                 : kHeadDim == 512 ? 2
                                                   : 4;
  // A stage has a tile's keys, or its values, in boxes of 64 columns.
  static constexpr int kBoxes = kHeadDim / 64, kBoxBytes = kKeys * kRowBytes, kStageBytes = kBoxes * kBoxBytes;
  // The warps that share out a stage's boxes. With small pages one could not start them all in time.
  static constexpr int kFillers = std::min(kBoxes, 4);
  // Of a warpgroup's sums. Where two share out an odd number, both compute the middle one.
  static constexpr int kOwnBoxes = ceil_div(kBoxes, kColumnGroups);
  // Then come the queries, also by 64 columns, which the output replaces in the end; the barriers; and a word
  // for each stage, with a bit for every 16 keys that are on no page.
  static constexpr int kQueriesAt = kStages * kStageBytes, kQueryBoxBytes = kRows * kRowBytes;
  static constexpr int kBarriersAt = kQueriesAt + kBoxes * kQueryBoxBytes, kHolesAt = kBarriersAt + 2 * kStages * 8;
  static constexpr int kSharedBytes = kHolesAt + kStages * 4;
  static_assert(kSharedBytes <= 227 << 10);
};

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    hopper_attention_kernel(const __grid_constant__ NibbleAttention a, const __grid_constant__ HopperCache cache,
                            const __grid_constant__ Tiles tiles) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char attention_shared[];
  Stages<Shape> stages(attention_shared, cache.pool.has_keys_only());
  if (threadIdx.x == 0) stages.init();
  __syncthreads();
  follow_previous();
  const auto for_own_tiles = [&](auto work) {
    unsigned index = blockIdx.x;
#pragma unroll 1
    for (bool goes_on = true; goes_on;) {
      const HopperTile tile = find_hopper_tile<Shape>(a, cache, tiles, index);
      if (index >= tile.end) return;
      index += gridDim.x, goes_on = index < tile.end;
      work(tile);
      stages.pass(tile.key_tiles);
    }
  };
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  if (warp >= 4 * Shape::kGroups) {
    give_up_registers<Shape::kGroups == 3 ? 32 : 40>();
    const int filler = warp - 4 * Shape::kGroups;
    if (filler < Shape::kFillers) for_own_tiles([&](const HopperTile& tile) { stages.fill(a, cache, tile, filler); });
  } else {
    take_registers<Shape::kGroups == 3 ? 160 : 232>();
    for_own_tiles([&](const HopperTile& tile) { WarpRows<Shape>(a, tiles.group, tile, stages, warp).run(); });
  }
#endif
}

// As [rows][heads that lie side by side][words], in boxes of 64 elements of one head. The rest reads as zero.
inline cudaError_t describe_pool(const NibbleAttention& a, const HopperCache& cache, void* pool, CUtensorMap& map) {
  static const auto encode = driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  if (!encode) return cudaErrorSymbolNotFound;
  const cuuint64_t rows = cuuint64_t(cache.pool.pages) * cache.pool.page_stride / cache.pool.row_stride;
  if (rows > INT_MAX) return cudaErrorInvalidConfiguration;
  const cuuint64_t head_bytes = a.head_dim * 2, strides[] = {head_bytes, cache.pool.row_stride * head_bytes};
  const cuuint64_t sizes[] = {head_bytes / 4, strides[1] / head_bytes, rows};
  const cuuint32_t box[] = {32, 1, cuuint32_t(cache.box_rows)}, steps[] = {1, 1, 1};
  return as_runtime_error(encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT32, 3, pool, sizes, strides, box, steps,
                                 CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                 CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE));
}

template <int kType, int kHeadDim>
cudaError_t launch_on_hopper(const NibbleAttention& a, const Cache& pool, const Tiles& tiles, const Target& target) {
  using Shape = HopperShape<kType, kHeadDim>;
  // A taller box would start further before a window.
  HopperCache cache{{}, {}, pool, a.pages.table ? std::gcd(Shape::kKeys, std::min(pool.rows, 64)) : Shape::kKeys};
  NIBBLE_TRY(describe_pool(a, cache, pool.keys, cache.keys));
  NIBBLE_TRY(describe_pool(a, cache, pool.values, cache.values));
  int64_t blocks = tiles.total(a);
  if (blocks > INT_MAX) return cudaErrorInvalidConfiguration;
  if (tiles.scope == Scope::kListed) {
    // A block without a tile still takes a multiprocessor for a while. If more sequences are listed, some take several.
    constexpr int kUsualSequences = 16;
    blocks = std::min(blocks, int64_t{a.tokens * tiles.group.size / tiles.rows + kUsualSequences} * a.kv_heads);
  }
  if (a.window <= 4 * Shape::kKeys) {
    // The tiles are short and alike. A block that takes several has the next one's keys fetched while it ends the last.
    int multiprocessors = 0;
    NIBBLE_TRY(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, target.device));
    blocks = std::min<int64_t>(blocks, multiprocessors);
  }
  return launch<hopper_attention_kernel<Shape>>(target, blocks, Shape::kThreads, Shape::kSharedBytes, a, cache, tiles);
}

cudaError_t find_shared_bytes(const Target& target, int& bytes) {
  return cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, target.device);
}

int rows_on_hopper(const NibbleAttention& a) {
  return with_head(a.head_dim, [](auto head) { return HopperShape<NIBBLE_F16, decltype(head)::value>::kRows; });
}

cudaError_t attend_on_hopper(const NibbleAttention& a, const Cache& cache, const Tiles& tiles, const Target& target) {
  return with_head(a.head_dim, [&](auto head) {
    constexpr int kHeadDim = decltype(head)::value;
    return a.type == NIBBLE_F16 ? launch_on_hopper<NIBBLE_F16, kHeadDim>(a, cache, tiles, target)
                                : launch_on_hopper<NIBBLE_BF16, kHeadDim>(a, cache, tiles, target);
  });
}

}  // namespace nibble::attending
