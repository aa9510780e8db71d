// What the threads of Hopper's attention share: their tile of queries, and the ring of keys and values.
#pragma once

#include "hopper_attention.cuh"
#include "hopper_ops.cuh"

namespace nibble::attending {

// Its rows count through [token][head of the group].
struct QueryTile {
  int batch, cache_head, first_row;
  Sequence sequence;
  int first_key, key_tiles;
};

template <class Shape>
__device__ __forceinline__ QueryTile find_query_tile(const NibbleAttention& a) {
  const int cache_heads = a.batch * a.kv_heads, group = a.heads / a.kv_heads;
  QueryTile tile;
  tile.cache_head = blockIdx.x % cache_heads;
  tile.batch = tile.cache_head / a.kv_heads;
  // Later tiles have more keys, so they start first.
  tile.first_row = (Shape::count_tiles(a) - 1 - blockIdx.x / cache_heads) * Shape::kRows;
  tile.sequence = find_sequence(a, tile.batch);
  const int first_token = tile.first_row / group;
  const int end_token = min((tile.first_row + Shape::kRows - 1) / group + 1, tile.sequence.fresh);
  tile.first_key = max(tile.sequence.held + first_token + 1 - a.window, 0);
  const int keys = first_token < end_token ? tile.sequence.held + end_token - tile.first_key : 0;
  tile.key_tiles = __shfl_sync(kAllLanes, ceil_div(keys, Shape::kKeys), 0);
  return tile;
}

// Keys and values have barriers of their own, since a tile's values are used one turn after its keys.
enum Part { kKeysPart, kValuesPart };

template <class Shape>
class Stages {
 public:
  __device__ explicit Stages(char* shared) : shared_(shared) {}

  __device__ void init() const {
    for (int i = 0; i < 2 * Shape::kStages; ++i) {
      filled(i / 2, Part(i % 2)).init(1);
      emptied(i / 2, Part(i % 2)).init(4 * Shape::kGroups);
    }
    publish_barriers();
  }

  __device__ __forceinline__ void fill(const CUtensorMap& keys, const CUtensorMap& values, int row, int tiles) const {
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile, row += Shape::kKeys) {
      fill_part(keys, tile, kKeysPart, row);
      fill_part(values, tile, kValuesPart, row);
    }
  }

  __device__ char* queries() const { return shared_ + Shape::kQueriesAt; }
  __device__ char* at(unsigned tile, Part part) const {
    return shared_ + tile % Shape::kStages * Shape::kStageBytes + part * Shape::kBoxes * Shape::kBoxBytes;
  }
  __device__ void await(unsigned tile, Part part) const { filled(tile, part).wait(tile / Shape::kStages % 2); }
  // A whole warp calls it.
  __device__ void release(unsigned tile, Part part) const { emptied(tile, part).arrive_if(threadIdx.x % 32 == 0); }

 private:
  __device__ Barrier& filled(unsigned tile, Part part) const {
    return reinterpret_cast<Barrier*>(shared_ + Shape::kBarriersAt)[tile % Shape::kStages * 2 + part];
  }
  __device__ Barrier& emptied(unsigned tile, Part part) const { return (&filled(tile, part))[2 * Shape::kStages]; }

  __device__ __forceinline__ void fill_part(const CUtensorMap& map, unsigned tile, Part part, int row) const {
    emptied(tile, part).wait(tile / Shape::kStages % 2 ^ 1);
    filled(tile, part).arrive_expecting(Shape::kBoxes * Shape::kBoxBytes);
#pragma unroll
    for (int box = 0; box < Shape::kBoxes; ++box) {
      filled(tile, part).copy_box(at(tile, part) + box * Shape::kBoxBytes, map, box * 32, row, Eviction::kNormal);
    }
  }

  char* shared_;
};

}  // namespace nibble::attending
