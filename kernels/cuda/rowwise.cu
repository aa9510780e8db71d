// Functions of a whole row. A block takes a row.
#include "decoder.cuh"
#include "vec.cuh"

namespace nibble {
namespace rowwise {

constexpr int kMaxThreads = 1024, kPerThread = 4;

// Every thread gets the same bits.
template <class Join>
__device__ __forceinline__ float join_over_block(float own, Join join) {
  for (int distance = 16; distance > 0; distance /= 2) own = join(own, __shfl_xor_sync(kAllLanes, own, distance));
  __syncthreads();
  if (threadIdx.x % 32 == 0) shared<float>(threadIdx.x / 32 * sizeof(float)) = own;
  __syncthreads();
  own = shared<float>(0);
  for (unsigned warp = 1; warp < blockDim.x / 32; ++warp) own = join(own, shared<float>(warp * sizeof(float)));
  return own;
}

__device__ __forceinline__ bool is_above(float a, float b) { return a > b || (a != a && b == b); }

struct Row {
  const NibbleRowwise& launch;
  int64_t row;

  __device__ __forceinline__ float input(int64_t column) const {
    return load_float(launch.input, launch.type, row * launch.input_stride + column);
  }

  // -1 for an index that is out of range.
  __device__ __forceinline__ int position(int index) const {
    const int given = load(launch.indices + (row * launch.count + index) * launch.index_step);
    return given < -launch.width || given >= launch.width ? -1 : given + (given < 0) * launch.width;
  }

  template <class Term>
  __device__ __forceinline__ float sum(Term term) const {
    float own = 0;
    for (int64_t column = threadIdx.x; column < launch.width; column += blockDim.x) own += term(input(column));
    return join_over_block(own, [](float a, float b) { return a + b; });
  }

  template <class Value>
  __device__ __forceinline__ void fill(int width, Value value) const {
    for (int64_t column = threadIdx.x; column < width; column += blockDim.x) {
      store_float(launch.output, launch.type, row * width + column, value(column));
    }
  }

  __device__ __forceinline__ void softmax() const {
    float largest = -INFINITY;
    for (int64_t at = threadIdx.x; at < launch.width; at += blockDim.x) largest = fmaxf(largest, input(at));
    largest = join_over_block(largest, [](float a, float b) { return fmaxf(a, b); });
    const float total = sum([=](float x) { return expf(x - largest); });
    fill(launch.width, [&](int column) { return expf(input(column) - largest) / total; });
  }

  __device__ __forceinline__ void top() const {
    for (int own = threadIdx.x; own < launch.width; own += blockDim.x) {
      const float value = input(own);
      int rank = 0;
      for (int other = 0; other < launch.width; ++other) {
        rank += other < own ? !is_above(value, input(other)) : is_above(input(other), value);
      }
      if (rank >= launch.count) continue;
      if (launch.output) store_float(launch.output, launch.type, row * launch.count + rank, value);
      if (launch.positions) store(launch.positions + row * launch.count + rank, int64_t{own});
    }
  }

  __device__ __forceinline__ float scattered(int column) const {
    float value = input(column);
    for (int index = 0; index < launch.count && row < launch.index_rows; ++index) {
      const int at = position(index);
      if (at < 0) return NAN;
      if (at == column) value = load_float(launch.updates, launch.type, row * launch.count + index);
    }
    return value;
  }
};

__global__ void __launch_bounds__(kMaxThreads) rowwise_kernel(const __grid_constant__ NibbleRowwise launch) {
  const Row row{launch, blockIdx.x};
  follow_previous();
  if (launch.function == NIBBLE_ROW_SOFTMAX) {
    row.softmax();
  } else if (launch.function == NIBBLE_ROW_UNIT) {
    const float squares = row.sum([](float x) { return x * x; }), factor = squares == 0 ? 0 : 1 / sqrtf(squares);
    row.fill(launch.width, [&](int column) { return row.input(column) * factor; });
  } else if (launch.function == NIBBLE_ROW_SUM) {
    const float total = row.sum([](float x) { return x; });
    row.fill(1, [&](int) { return total; });
  } else if (launch.function == NIBBLE_ROW_TOP) {
    row.top();
  } else if (launch.function == NIBBLE_ROW_GATHER) {
    row.fill(launch.count, [&](int index) { return row.position(index) < 0 ? NAN : row.input(row.position(index)); });
  } else {
    row.fill(launch.width, [&](int column) { return row.scattered(column); });
  }
}

}  // namespace rowwise

cudaError_t launch_rowwise(const NibbleRowwise& arguments, const Target& target) {
  using namespace rowwise;
  const int per_thread = arguments.rows > kMaxThreads ? kPerThread : 1;
  const int warps = arguments.width >= kMaxThreads * per_thread ? 32 : (arguments.width - 1) / (32 * per_thread) + 1;
  return launch<rowwise_kernel>(target, arguments.rows, warps * 32, warps * sizeof(float), arguments);
}

}  // namespace nibble

NIBBLE_ENTRY(rowwise, NibbleRowwise, "computing a function of rows")
