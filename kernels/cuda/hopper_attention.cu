// Attention for prompts on Hopper: 16-bit, without a soft cap. A block takes a tile of the queries that read one key
// head. One thread has TMA fill a ring of stages with keys and values, and each other warpgroup has 64 of the rows.
// Of the widest heads a warpgroup's registers hold only half the sums, so two take the same rows, and compute the same
// scores.
#include "hopper_attention.cuh"
#include "row_loader.cuh"
#include "tensor_map.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
#include "hopper_attention_rows.cuh"
#endif

namespace nibble::attending {

struct HopperCaches {
  CUtensorMap keys, values;
  int capacity;
  bool has_keys_only;
};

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
  // Of a warpgroup's sums. Where two share out an odd number, both compute the middle one.
  static constexpr int kOwnBoxes = ceil_div(kBoxes, kColumnGroups);
  // Then come the queries, also by 64 columns, which the output replaces in the end; and the barriers.
  static constexpr int kQueriesAt = kStages * kStageBytes, kQueryBoxBytes = kRows * kRowBytes;
  static constexpr int kBarriersAt = kQueriesAt + kBoxes * kQueryBoxBytes, kSharedBytes = kBarriersAt + 2 * kStages * 8;
  static_assert(kSharedBytes <= 227 << 10);

  static __host__ __device__ int count_tiles(const NibbleAttention& a) {
    return ceil_div(a.tokens * (a.heads / a.kv_heads), kRows);
  }
};

template <class Shape>
__global__ void __launch_bounds__(Shape::kThreads, 1)
    hopper_attention_kernel(const __grid_constant__ NibbleAttention a, const __grid_constant__ HopperCaches caches,
                            const __grid_constant__ Group group) {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
  extern __shared__ __align__(1024) char attention_shared[];
  const Stages<Shape> stages(attention_shared, caches.has_keys_only);
  if (threadIdx.x == 0) stages.init();
  __syncthreads();
  const QueryTile tile = find_query_tile<Shape>(a, group);
  follow_previous();
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0);
  if (warp >= 4 * Shape::kGroups) {
    give_up_registers<Shape::kGroups == 3 ? 32 : 40>();
    if (threadIdx.x == 128 * Shape::kGroups) {
      stages.fill(caches.keys, caches.values, tile.cache_head * caches.capacity + tile.first_key, tile.key_tiles);
    }
  } else {
    take_registers<Shape::kGroups == 3 ? 160 : 232>();
    WarpRows<Shape>(a, group, tile, stages, warp).run();
  }
#endif
}

template <int kType, int kHeadDim>
cudaError_t launch_on_hopper(const NibbleAttention& a, const Cache& cache, const Target& target) {
  using Shape = HopperShape<kType, kHeadDim>;
  const int64_t rows = int64_t{a.batch} * a.kv_heads * cache.capacity;
  if (rows > INT_MAX) return cudaErrorInvalidConfiguration;
  HopperCaches caches{};
  caches.capacity = cache.capacity, caches.has_keys_only = cache.has_keys_only();
  NIBBLE_TRY(describe({cache.keys, rows, a.head_dim / 2, Shape::kKeys, 32, true}, caches.keys));
  NIBBLE_TRY(describe({cache.values, rows, a.head_dim / 2, Shape::kKeys, 32, true}, caches.values));
  const int64_t blocks = int64_t{Shape::count_tiles(a)} * a.batch * a.kv_heads;
  return launch<hopper_attention_kernel<Shape>>(target, blocks, Shape::kThreads, Shape::kSharedBytes, a, caches,
                                                Group(a));
}

cudaError_t find_shared_bytes(const Target& target, int& bytes) {
  return cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, target.device);
}

cudaError_t attend_on_hopper(const NibbleAttention& a, const Cache& cache, const Target& target) {
  return with_head(a.head_dim, [&](auto head) {
    constexpr int kHeadDim = decltype(head)::value;
    return a.type == NIBBLE_F16 ? launch_on_hopper<NIBBLE_F16, kHeadDim>(a, cache, target)
                                : launch_on_hopper<NIBBLE_BF16, kHeadDim>(a, cache, target);
  });
}

}  // namespace nibble::attending
