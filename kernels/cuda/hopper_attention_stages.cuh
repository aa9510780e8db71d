// What the threads of Hopper's attention share: their tile of queries, and the ring of keys and values.
#pragma once

#include "hopper_attention_cache.cuh"
#include "hopper_ops.cuh"

namespace nibble::attending {

struct HopperTile : QueryTile {
  int first_key, end_key, key_tiles;
};

template <class Shape>
__device__ __forceinline__ HopperTile find_hopper_tile(const NibbleAttention& a, const HopperCache& cache,
                                                       const Tiles& tiles, unsigned index) {
  const QueryTile tile = find_tile(a, tiles, index);
  const Visible context = visible_to_tile(a, tiles.group, tile.sequence, tile.first_row, Shape::kRows);
  // A box must not cross pages.
  const int first = a.pages.table ? context.first & -cache.box_rows : context.first;
  return {tile, first, context.end, __shfl_sync(kAllLanes, ceil_div(context.end - first, Shape::kKeys), 0)};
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

  // A whole warp calls it. Each lane finds the page of 16 of a tile's keys, a tile ahead.
  __device__ __forceinline__ void fill(const NibbleAttention& a, const HopperCache& cache, const HopperTile& own,
                                       int filler) const {
    const Cache& pool = cache.pool;
    const bool is_side_by_side = pool.row_stride > 1;
    const int end = threadIdx.x % 32 < Shape::kKeys / 16 ? own.end_key : 0;
    const auto find = [&](int key) {
      return key < end ? Cache::page_at(a, own.sequence.index, pool.entry_of(key)) : -1;
    };
    int key = own.first_key + threadIdx.x % 32 * 16, page = find(key);
#pragma unroll 1
    for (int tile = 0; tile < own.key_tiles; ++tile) {
      const uint32_t holes = __ballot_sync(kAllLanes, key < end && !pool.has(page));
      const int run = is_side_by_side ? page : static_cast<unsigned>(page) * a.kv_heads + own.kv_head;
      const int row = pool.has(page) ? run * pool.rows + pool.row_of(key) : -Shape::kKeys;
      key += Shape::kKeys, page = find(key);
#pragma unroll 1
      for (int part = 0; part < (has_keys_only_ ? 1 : 2); ++part) {
        fill_part(part ? cache.values : cache.keys, cache.box_rows, turn_of(tile, Part(part)),
                  is_side_by_side ? own.kv_head : 0, row, holes, filler);
      }
    }
  }

  // Goes on to the block's next tile of queries.
  __device__ void pass(int key_tiles) { passed_ += key_tiles; }

  __device__ char* queries() const { return shared_ + Shape::kQueriesAt; }
  __device__ char* at(unsigned tile, Part part) const { return stage_of(turn_of(tile, part)); }
  __device__ uint32_t holes(unsigned tile) const { return holes_of(turn_of(tile, kKeysPart)); }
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
  __device__ unsigned turn_of(unsigned tile, Part part) const {
    return has_keys_only_ ? passed_ + tile : 2 * (passed_ + tile) + part;
  }

  __device__ char* stage_of(unsigned turn) const { return shared_ + turn % Shape::kStages * Shape::kStageBytes; }
  __device__ uint32_t& holes_of(unsigned turn) const {
    return reinterpret_cast<uint32_t*>(shared_ + Shape::kHolesAt)[turn % Shape::kStages];
  }
  __device__ Barrier& filled(unsigned turn) const {
    return reinterpret_cast<Barrier*>(shared_ + Shape::kBarriersAt)[turn % Shape::kStages];
  }
  __device__ Barrier& emptied(unsigned turn) const { return (&filled(turn))[Shape::kStages]; }

  __device__ __forceinline__ void fill_part(const CUtensorMap& map, int box_rows, unsigned turn, int head, int own_row,
                                            uint32_t holes, int filler) const {
    const bool leads = threadIdx.x % 32 == 0;
    emptied(turn).wait(turn / Shape::kStages % 2 ^ 1);
    if (leads && filler == 0) holes_of(turn) = holes, filled(turn).arrive_expecting(Shape::kStageBytes);
#pragma unroll 1
    for (int first = 0; first < Shape::kKeys; first += box_rows) {
      const int row = __shfl_sync(kAllLanes, own_row, first / 16);
      if (!leads) continue;
#pragma unroll
      for (int i = 0; i < ceil_div(Shape::kBoxes, Shape::kFillers); ++i) {
        const int box = i * Shape::kFillers + filler;
        if (box >= Shape::kBoxes) break;
        asm volatile(
            "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%3, %4, %5}], "
            "[%2];" ::"r"(shared_address(stage_of(turn) + box * Shape::kBoxBytes + first * kRowBytes)),
            "l"(&map), "r"(shared_address(&filled(turn))), "r"(box * 32), "r"(head), "r"(row)
            : "memory");
      }
    }
  }

  char* shared_;
  bool has_keys_only_;
  unsigned passed_ = 0;
};

}  // namespace nibble::attending
