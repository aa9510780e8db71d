// Routing: chooses each token's experts, then sorts the routes by expert and cuts them into tiles.
//
// An expert's rows land in any order, since integer atomics place them. No result depends on it: a GEMM sums each row
// in the same order wherever it lies, and the combine goes by rank.
#include <algorithm>

#include "steps.cuh"
#include "top_k.cuh"

namespace nibble {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kChooseWarps = 8;
constexpr int kRoutesPerSortBlock = 2048;

__host__ __device__ int all_experts(const NibbleRoute& route) { return route.choice.experts + route.choice.shared; }

__device__ int warp_prefix_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int lower = __shfl_up_sync(kAllLanes, value, distance);
    if (threadIdx.x % 32 >= distance) value += lower;
  }
  return value;
}

// One block's view of the routes: per expert, how many there are, and the row that its next one gets.
struct Sorter {
  const NibbleRoute& route;
  int* counts;
  int* cursors;

  __device__ Sorter(const NibbleRoute& route, int* shared)
      : route(route), counts(shared), cursors(shared + all_experts(route)) {
    for (int i = threadIdx.x; i < 2 * all_experts(route); i += blockDim.x) shared[i] = 0;
    __syncthreads();
  }

  // Counts the routes from `begin`, a multiple of 4, to `end`.
  __device__ void count(int* totals, int begin, int end) const {
#pragma unroll 4
    for (int i = begin + threadIdx.x * 4; i + 4 <= end; i += blockDim.x * 4) {
      const int4 experts = __ldcg(reinterpret_cast<const int4*>(route.experts_of_routes + i));
      for (const int expert : {experts.x, experts.y, experts.z, experts.w}) atomicAdd(totals + expert, 1);
    }
    if (threadIdx.x < end % 4) atomicAdd(totals + __ldcg(route.experts_of_routes + end - 1 - threadIdx.x), 1);
  }

  // The first warp moves each cursor past the lower experts' rows; in the first block it also writes the tiles.
  // A cursor comes in as the number of its expert's routes that earlier blocks place, which `counts` leaves out.
  __device__ void lay_out() const {
    __syncthreads();
    if (threadIdx.x < 32) {
      int rows_before = 0, tiles_before = 0;
      for (int expert = threadIdx.x; expert - threadIdx.x < all_experts(route); expert += 32) {
        const int rows = expert < all_experts(route) ? counts[expert] + cursors[expert] : 0;
        const int tiles = ceil_div(rows, route.tile_rows);
        const int rows_end = rows_before + warp_prefix_sum(rows), tiles_end = tiles_before + warp_prefix_sum(tiles);
        if (expert < all_experts(route)) cursors[expert] += rows_end - rows;
        if (blockIdx.x == 0) write_tiles(expert, rows_end - rows, rows, tiles_end - tiles, tiles);
        rows_before = __shfl_sync(kAllLanes, rows_end, 31);
        tiles_before = __shfl_sync(kAllLanes, tiles_end, 31);
      }
      if (blockIdx.x == 0) {
        for (int slot = tiles_before + threadIdx.x; slot < route.tile_slots; slot += 32) write_tile(slot, 0, 0, 0);
      }
    }
    __syncthreads();
  }

  __device__ void place(int index, int expert) const {
    const int row = atomicAdd(cursors + expert, 1);
    route.rows_of_routes[index] = row;
    route.tokens_of_rows[row] = index / route.choice.top_k;
  }

 private:
  __device__ void write_tile(int slot, int expert, int first_row, int rows) const {
    reinterpret_cast<int4*>(route.tiles)[slot] = make_int4(expert, first_row, rows, 0);
  }

  __device__ void write_tiles(int expert, int first_row, int rows, int first_slot, int tiles) const {
    const int size = route.even_tiles && tiles > 1 ? ceil_div(rows, 16 * tiles) * 16 : route.tile_rows;
    for (int i = 0; i < tiles; ++i)
      write_tile(first_slot + i, expert, first_row + i * size, min(size, rows - i * size));
  }
};

extern __shared__ int shared[];

// Few tokens: one block does it all, a warp per token.
template <int kPerLane>
__global__ void __launch_bounds__(kMaxThreads) route_kernel(const __grid_constant__ NibbleRoute route) {
  const Sorter sorter(route, shared);
  int* experts_of_routes = shared + 2 * all_experts(route);
  const int token = threadIdx.x / 32;
  follow_previous();
  choose_experts<kPerLane>(route.choice, token, [&](int rank, int expert, float weight) {
    const int index = token * route.choice.top_k + rank;
    route.weights[index] = weight;
    route.experts_of_routes[index] = experts_of_routes[index] = expert;
    atomicAdd(sorter.counts + expert, 1);
  });
  sorter.lay_out();
  for (int i = threadIdx.x; i < route.choice.tokens * route.choice.top_k; i += blockDim.x)
    sorter.place(i, experts_of_routes[i]);
}

template <int kPerLane>
__global__ void __launch_bounds__(kChooseWarps * 32) choose_kernel(const __grid_constant__ NibbleRoute route) {
  const int token = blockIdx.x * kChooseWarps + threadIdx.x / 32;
  follow_previous();
  if (token >= route.choice.tokens) return;
  choose_experts<kPerLane>(route.choice, token, [&](int rank, int expert, float weight) {
    route.weights[token * route.choice.top_k + rank] = weight;
    route.experts_of_routes[token * route.choice.top_k + rank] = expert;
  });
}

// Every block counts all routes, so that none waits for another, and places its own share.
__global__ void __launch_bounds__(kMaxThreads) sort_kernel(const __grid_constant__ NibbleRoute route) {
  const Sorter sorter(route, shared);
  const int routes = route.choice.tokens * route.choice.top_k, begin = blockIdx.x * kRoutesPerSortBlock;
  follow_previous();
  sorter.count(sorter.cursors, 0, begin);
  sorter.count(sorter.counts, begin, routes);
  sorter.lay_out();
  for (int i = begin + threadIdx.x; i < min(routes, begin + kRoutesPerSortBlock); i += kMaxThreads) {
    sorter.place(i, __ldcg(route.experts_of_routes + i));
  }
}

template <int kPerLane>
cudaError_t launch_for(const NibbleRoute& route, const Target& target) {
  const int routes = route.choice.tokens * route.choice.top_k, sorter_bytes = 2 * all_experts(route) * sizeof(int);
  if (route.choice.tokens * 32 <= kMaxThreads) {
    return launch<route_kernel<kPerLane>>(target, 1, route.choice.tokens * 32, sorter_bytes + routes * sizeof(int),
                                          route);
  }
  NIBBLE_TRY(launch<choose_kernel<kPerLane>>(target, ceil_div(route.choice.tokens, kChooseWarps), kChooseWarps * 32, 0,
                                             route));
  return launch<sort_kernel>(target, ceil_div(routes, kRoutesPerSortBlock), kMaxThreads, sorter_bytes, route);
}

}  // namespace

cudaError_t launch_route(const NibbleRoute& route, const Target& target) {
  const int per_lane = ceil_div(route.choice.experts, 32);
  if (per_lane > 128 || route.choice.top_k > kMaxRanks) return cudaErrorInvalidValue;
  if (per_lane == 1) return launch_for<1>(route, target);
  if (per_lane <= 4) return launch_for<4>(route, target);
  if (per_lane <= 8) return launch_for<8>(route, target);
  if (per_lane <= 16) return launch_for<16>(route, target);
  return per_lane <= 32 ? launch_for<32>(route, target) : launch_for<128>(route, target);
}

}  // namespace nibble
