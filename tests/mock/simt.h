// Stands in for kernels/cuda/simt.cuh, and for CUDA's built-ins, so that the decoder's kernels compile for the host.
#ifndef NIBBLE_SIMT_CUH_
#define NIBBLE_SIMT_CUH_

#include <algorithm>
#include <climits>
#include <type_traits>

#include "device.h"
#include "floats.h"
#include "grid.h"
#include "warp.h"

#define __global__
#define __host__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)
#define threadIdx (::mock::Index{::mock::Grid::get().thread->index})
#define blockIdx (::mock::Index{::mock::Grid::get().block})
#define blockDim (::mock::Index{::mock::Grid::get().block_threads})

enum cudaError_t { cudaSuccess, cudaErrorInvalidValue };
#define NIBBLE_TRY(call) (call)

namespace mock {

struct Index {
  unsigned x;
};

}  // namespace mock

namespace nibble {

using std::max;
using std::min;

// These alias anything, as nvcc's do in effect.
struct [[gnu::may_alias]] uint4 {
  uint32_t x, y, z, w;
};
struct [[gnu::may_alias]] float2 {
  float x, y;
};
struct [[gnu::may_alias]] float4 {
  float x, y, z, w;
};

constexpr unsigned kAllLanes = 0xffffffff;

template <class Int>
constexpr Int ceil_div(Int a, int b) {
  return (a + b - 1) / b;
}

inline uint32_t __float_as_uint(float value) { return mock::bit_cast<uint32_t>(value); }
inline float __uint_as_float(uint32_t bits) { return mock::bit_cast<float>(bits); }

[[gnu::noinline]] inline float to_float(uint32_t bits, int type) {
  return type == NIBBLE_F32 ? __uint_as_float(bits) : mock::widen(type, bits);
}

[[gnu::noinline]] inline uint32_t to_pair(float low, float high, int type) {
  return mock::narrow(type, low) | uint32_t{mock::narrow(type, high)} << 16;
}

inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }
inline float rsqrtf(float value) { return 1 / std::sqrt(value); }
inline float __fdividef(float a, float b) { return a / b; }
inline float fast_log(float value) { return std::log(value); }

template <class T>
T* settled(T* address) {
  return address;
}

inline float power_of_two(float exponent) { return exponent < -126 ? 0 : std::exp2(exponent); }

struct Target {
  mock::Device& device;
  void* stream;
};

template <auto kKernel, class... Arguments>
cudaError_t launch(const Target& target, int64_t blocks, int threads, int shared_bytes, const Arguments&... arguments) {
  // The least that any GPU from sm_80 on gives a block.
  constexpr int kMaxSharedBytes = 99 << 10;
  REQUIRE(blocks >= 1 && blocks <= INT_MAX && shared_bytes <= kMaxSharedBytes);
  REQUIRE(threads >= mock::kLanes && threads <= 1024 && threads % mock::kLanes == 0);
  target.device.enqueue(target.stream, [=](mock::Memory& memory) {
    mock::Grid::get().run(memory, blocks, threads, shared_bytes, [&] { kKernel(arguments...); });
  });
  return cudaSuccess;
}

namespace {

inline void release_next() {}
inline void follow_previous() { mock::Grid::get().thread->has_followed = true; }

template <class T>
T load(const T* from) {
  T value;
  std::memcpy(&value, mock::Grid::get().global(from, sizeof(T)), sizeof(T));
  return value;
}

template <class T>
T load_early(const T* from) {
  T value;
  std::memcpy(&value, mock::Grid::get().early(from, sizeof(T)), sizeof(T));
  return value;
}

template <class T>
T __ldcv(const T* from) {
  return load_early(from);
}

inline void prefetch(const void* line) { mock::Grid::get().early(line, 1); }

template <class T>
void store(T* to, const T& value) {
  std::memcpy(mock::Grid::get().global(to, sizeof(T)), &value, sizeof(T));
}

template <class T>
void store_early(T* to, const T& value) {
  std::memcpy(mock::Grid::get().early(to, sizeof(T)), &value, sizeof(T));
}

inline uint32_t count_up(uint32_t* counter, uint32_t period) {
  const uint32_t before = load(counter);
  store(counter, before + 1 < period ? before + 1 : 0);
  return before;
}

template <class T>
T& shared(int offset) {
  return *reinterpret_cast<T*>(mock::Grid::get().shared(offset, sizeof(T)));
}

inline void __syncthreads(int line = __builtin_LINE()) { mock::Grid::get().meet({nullptr, line}); }

inline float __shfl_sync(unsigned mask, float value, int source, int line = __builtin_LINE()) {
  struct Operands {
    float value, result;
    int source;
  } mine{value, 0, source};
  REQUIRE(mask == kAllLanes && source >= 0 && source < mock::kLanes);
  const mock::Collective exchange = [](void* const(&lanes)[mock::kLanes]) {
    for (void* lane : lanes) {
      Operands& operands = *static_cast<Operands*>(lane);
      operands.result = static_cast<Operands*>(lanes[operands.source])->value;
    }
  };
  mock::Grid::get().meet({exchange, line}, &mine);
  return mine.result;
}

inline float __shfl_xor_sync(unsigned mask, float value, int distance, int line = __builtin_LINE()) {
  REQUIRE(distance > 0);
  return __shfl_sync(mask, value, (threadIdx.x % mock::kLanes) ^ distance, line);
}

}  // namespace
}  // namespace nibble

#endif  // NIBBLE_SIMT_CUH_
