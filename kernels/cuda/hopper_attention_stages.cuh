// What the threads of Hopper's attention share: their tile of queries, and the ring of keys and values.
#pragma once

#include "hopper_attention.cuh"
#include "hopper_ops.cuh"

namespace nibble::attending {

struct QueryTile {
  int batch, kv_head, cache_head, first_row;
  Sequence sequence;
  int first_key, key_tiles;
};

template <class Shape>
__device__ __forceinline__ QueryTile find_query_tile(const NibbleAttention& a, const Group& group) {
  const int cache_heads = a.batch * a.kv_heads;
  QueryTile tile;
  tile.cache_head = blockIdx.x % cache_heads;
  tile.batch = tile.cache_head / a.kv_heads, tile.kv_head = tile.cache_head % a.kv_heads;
  // Later tiles have more keys, so they start first.
  tile.first_row = (Shape::count_tiles(a) - 1 - blockIdx.x / cache_heads) * Shape::kRows;
  tile.sequence = find_sequence(a, tile.batch);
  const Visible context = visible_to_tile(a, group, tile.sequence, tile.first_row, Shape::kRows);
  tile.first_key = context.first;
  tile.key_tiles = __shfl_sync(kAllLanes, ceil_div(context.end - context.first, Shape::kKeys), 0);
  return tile;
}

// Keys and values have stages of their own, since a tile's values are used one turn after its keys. Where the keys
// stand for both, their stage is kept until then.
enum Part { kKeysPart, kValuesPart };

template <class Shape>
class Stages {
 public:
  __device__ Stages(char* shared, bool has_keys_only) : shared_(shared), has_keys_only_(has_keys_only) {}

  __device__ void init() const {
    for (int i = 0; i < Shape::kStages; ++i) {
      filled(i).init(1);
      emptied(i).init(4 * Shape::kGroups);
    }
    publish_barriers();
  }

  __device__ __forceinline__ void fill(const CUtensorMap& keys, const CUtensorMap& values, int row, int tiles) const {
#pragma unroll 1
    for (int tile = 0; tile < tiles; ++tile, row += Shape::kKeys) {
      fill_part(keys, tile, kKeysPart, row);
      if (!has_keys_only_) fill_part(values, tile, kValuesPart, row);
    }
  }

  __device__ char* queries() const { return shared_ + Shape::kQueriesAt; }
  __device__ char* at(unsigned tile, Part part) const {
    return shared_ + turn_of(tile, part) % Shape::kStages * Shape::kStageBytes;
  }
  __device__ void await(unsigned tile, Part part) const {
    const unsigned turn = turn_of(tile, part);
    filled(turn).wait(turn / Shape::kStages % 2);
  }
  // A whole warp calls it.
  __device__ void release(unsigned tile, Part part) const {
    emptied(turn_of(tile, part)).arrive_if(threadIdx.x % 32 == 0 && (part == kValuesPart || !has_keys_only_));
  }

 private:
  // Counts the stages that were filled before.
  __device__ unsigned turn_of(unsigned tile, Part part) const { return has_keys_only_ ? tile : 2 * tile + part; }

  __device__ Barrier& filled(unsigned turn) const {
    return reinterpret_cast<Barrier*>(shared_ + Shape::kBarriersAt)[turn % Shape::kStages];
  }
  __device__ Barrier& emptied(unsigned turn) const { return (&filled(turn))[Shape::kStages]; }

  __device__ __forceinline__ void fill_part(const CUtensorMap& map, unsigned tile, Part part, int row) const {
    const unsigned turn = turn_of(tile, part);
    emptied(turn).wait(turn / Shape::kStages % 2 ^ 1);
    filled(turn).arrive_expecting(Shape::kStageBytes);
#pragma unroll
    for (int box = 0; box < Shape::kBoxes; ++box) {
      filled(turn).copy_box(at(tile, part) + box * Shape::kBoxBytes, map, box * 32, row, Eviction::kNormal);
    }
  }

  char* shared_;
  bool has_keys_only_;
};

}  // namespace nibble::attending
