// Describes a matrix to Hopper's copy engine (TMA).
#pragma once

#include <cstdint>

#include "driver.cuh"

namespace nibble {

// A row-major matrix of 32-bit words, copied a box at a time. What lies outside it reads as zero.
struct WordMatrix {
  const void* words;
  int64_t rows;
  int64_t columns;
  int box_rows;
  int box_columns;
  bool swizzled = false;
};

inline cudaError_t describe(const WordMatrix& matrix, CUtensorMap& map) {
  static const auto encode = driver_function<PFN_cuTensorMapEncodeTiled_v12000>("cuTensorMapEncodeTiled");
  if (!encode) return cudaErrorSymbolNotFound;
  const cuuint64_t sizes[] = {cuuint64_t(matrix.columns), cuuint64_t(matrix.rows)}, row_bytes = sizes[0] * 4;
  const cuuint32_t box[] = {cuuint32_t(matrix.box_columns), cuuint32_t(matrix.box_rows)}, steps[] = {1, 1};
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT32, 2, const_cast<void*>(matrix.words), sizes, &row_bytes, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, matrix.swizzled ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return as_runtime_error(result);
}

}  // namespace nibble
