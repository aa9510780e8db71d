// What a Hopper block's producer and consumers walk through in step: its tiles, and the ring of stages.
#pragma once

#include "hopper_ops.cuh"

namespace nibble {

// One thread's place in the ring of stages.
template <class Gemm>
class Ring {
 public:
  __device__ explicit Ring(char* shared) : shared_(shared) {}

  __device__ char* stage() const { return shared_ + index_ * Gemm::kStageBytes; }
  __device__ Barrier& filled() const { return barriers()[index_]; }
  __device__ Barrier& emptied() const { return barriers()[Gemm::kStages + index_]; }
  __device__ void wait_until_filled() const { filled().wait(parity_); }
  __device__ void wait_until_emptied() const { emptied().wait(parity_ ^ 1); }

  __device__ void advance() {
    if (++index_ == Gemm::kStages) index_ = 0, parity_ ^= 1;
  }

 private:
  __device__ Barrier* barriers() const { return reinterpret_cast<Barrier*>(shared_ + Gemm::kBarriersAt); }

  char* shared_;
  int index_ = 0, parity_ = 0;
};

// A block's tiles. Each is looked up while the one before it runs.
template <class Gemm>
class Schedule {
 public:
  __device__ explicit Schedule(const NibbleGemm& gemm) : gemm_(gemm), index_(blockIdx.x / Gemm::kSplits) { look_up(); }

  __device__ bool next(Tile& tile) {
    while (index_ < count()) {
      tile = ahead_;
      index_ += gridDim.x / Gemm::kSplits;
      look_up();
      if (tile.rows > 0) return true;
    }
    return false;
  }

 private:
  __device__ unsigned count() const { return Gemm::Tiles::count(gemm_); }
  __device__ void look_up() {
    if (index_ < count()) ahead_ = Gemm::Tiles::at(gemm_, index_);
  }

  const NibbleGemm& gemm_;
  unsigned index_;
  Tile ahead_;
};

}  // namespace nibble
