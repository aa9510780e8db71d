// Reads a head, normalizes it and rotates it.
#pragma once

#include "attention_heads.cuh"

namespace nibble::attending {

constexpr int kPairSize = 2 * kVecSize;

// `lanes` consecutive ones share out a head, each with kPairs pairs of vectors. Where a pair rotates, one vector of
// angles turns it within itself. Loading is apart from the rest, so that all loads are in flight at once.
template <int kType, int kPairs>
class HeadLoader {
 public:
  HeadLoader() = default;

  // The head is zero unless `wanted`.
  __device__ __forceinline__ HeadLoader(const NibbleAttention& a, const Head& head, int lanes, bool wanted)
      : own_(at(head.array, head.first)),
        gain_(head.gain),
        cosines_(at(a.cosines, int64_t{head.position} * (head.rotary_size / 2))),
        sines_(at(a.sines, int64_t{head.position} * (head.rotary_size / 2))),
        epsilon_(head.epsilon),
        size_(wanted ? a.head_dim : 0),
        rotary_size_(wanted ? head.rotary_size : 0),
        lanes_(lanes) {}

  // Brings the lines into the L2 cache. It also has the addresses computed while there is time.
  __device__ __forceinline__ void prefetch_lines(const NibbleAttention& a) const {
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      if (column(a, i, 0) >= size_) break;
      prefetch(own_, kType, column(a, i, 0));
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        if (column(a, i, side) < size_) prefetch(gain_, kType, column(a, i, side));
      }
      if (rotates(i)) prefetch(cosines_, kType, pair(i) * kVecSize), prefetch(sines_, kType, pair(i) * kVecSize);
    }
  }

  template <bool kIsAligned>
  __device__ __forceinline__ void start(const NibbleAttention& a) {
    const auto read = [](bool wanted, const void* array, int index) {
      return wanted ? fetch_vec<kType, kIsAligned>(array, index) : Vec{};
    };
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const int first = column(a, i, side);
        raw_[i].vecs[side] = read(first < size_, own_, first);
        raw_[i].gains[side] = read(first < size_ && gain_, gain_, first);
      }
      raw_[i].cosines = read(rotates(i), cosines_, pair(i) * kVecSize);
      raw_[i].sines = read(rotates(i), sines_, pair(i) * kVecSize);
    }
  }

  __device__ __forceinline__ void start(const NibbleAttention& a) { a.is_aligned ? start<true>(a) : start<false>(a); }

  // Calls `take(column, vec)` for each of this lane's vectors. Past the head's end they are zero. A whole warp must
  // call it.
  template <class Take>
  __device__ __forceinline__ void finish(const NibbleAttention& a, Take take) const {
    const float factor = a.query_gain || a.key_gain || a.value_gain ? norm_factor(a) : 0;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      Vec vecs[2] = {raw_[i].vecs[0], raw_[i].vecs[1]};
      if ((gain_ && size_ > 0) || rotates(i)) {
        float values[2][kVecSize];
#pragma unroll
        for (int side = 0; side < 2; ++side) widen(vecs[side], kType, values[side]);
        if (gain_) normalize(raw_[i], factor, values);
        if (rotates(i)) a.interleaved ? rotate<true>(raw_[i], values) : rotate<false>(raw_[i], values);
#pragma unroll
        for (int side = 0; side < 2; ++side) vecs[side] = narrow(values[side], kType);
      }
#pragma unroll
      for (int side = 0; side < 2; ++side) take(column(a, i, side), vecs[side]);
    }
  }

 private:
  struct Raw {
    Vec vecs[2], gains[2], cosines, sines;
  };

  static __device__ __forceinline__ const void* at(const void* array, int64_t index) {
    return static_cast<const char*>(array) + index * bytes_of(kType);
  }

  __device__ __forceinline__ int pair(int i) const { return i * lanes_ + (threadIdx.x & (lanes_ - 1)); }
  __device__ __forceinline__ bool rotates(int i) const { return pair(i) * kPairSize < rotary_size_; }
  __device__ __forceinline__ int column(const NibbleAttention& a, int i, int side) const {
    const bool is_apart = rotates(i) && !a.interleaved;
    const int place = is_apart ? pair(i) * kVecSize + side * (rotary_size_ / 2) : pair(i) * kPairSize + side * kVecSize;
    // The first pairs are those that rotate, and the columns before them come next.
    if (rotates(i)) return place + a.rotary_offset;
    return place < rotary_size_ + a.rotary_offset ? place - rotary_size_ : place;
  }

  __device__ __forceinline__ float norm_factor(const NibbleAttention& a) const {
    float squares[2] = {};
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i) {
      float values[kVecSize];
      widen(raw_[i / 2].vecs[i % 2], kType, values);
#pragma unroll
      for (const float value : values) squares[i % 2] += value * value;
    }
    return rsqrtf(sum_over_lanes(squares[0] + squares[1], lanes_) * (1.0f / a.head_dim) + epsilon_);
  }

  static __device__ __forceinline__ void normalize(const Raw& raw, float factor, float (&values)[2][kVecSize]) {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      float gains[kVecSize];
      widen(raw.gains[side], kType, gains);
#pragma unroll
      for (int i = 0; i < kVecSize; ++i) values[side][i] *= factor * gains[i];
    }
  }

  template <bool kIsInterleaved>
  static __device__ __forceinline__ void rotate(const Raw& raw, float (&values)[2][kVecSize]) {
    float cosines[kVecSize], sines[kVecSize];
    widen(raw.cosines, kType, cosines);
    widen(raw.sines, kType, sines);
#pragma unroll
    for (int i = 0; i < kVecSize; ++i) {
      float& first = kIsInterleaved ? values[i / 4][i % 4 * 2] : values[0][i];
      float& second = kIsInterleaved ? values[i / 4][i % 4 * 2 + 1] : values[1][i];
      const float turned = first * cosines[i] - second * sines[i];
      second = second * cosines[i] + first * sines[i], first = turned;
    }
  }

  const void *own_, *gain_, *cosines_, *sines_;
  float epsilon_;
  int size_, rotary_size_, lanes_;
  Raw raw_[kPairs];
};

}  // namespace nibble::attending
