#include "tensor_map.h"

#include <algorithm>

namespace fused_wgrad::sm90 {
namespace {

constexpr int kBoxRowBytes = 128;

// Looked up through the runtime, so that nothing links the driver's library.
auto encoder() {
  static const auto function = [] {
    void* address = nullptr;
    GPU_CHECK(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &address, 12000,
                                               cudaEnableDefault));
    if (address == nullptr) throw std::runtime_error("the driver has no cuTensorMapEncodeTiled");
    return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(address);
  }();
  return function;
}

}  // namespace

bool can_map(const Matrix& matrix) {
  // Coordinates and tile indices are ints in the kernel.
  constexpr int64_t kLargestSide = int64_t{1} << 30, kLargestRowBytes = int64_t{1} << 39;
  return matrix.has_aligned_rows() && std::max(matrix.rows, matrix.columns) <= kLargestSide &&
         matrix.row_stride * size_of(matrix.dtype) <= kLargestRowBytes;
}

CUtensorMap map_slabs(const Slabs& slabs, int box_rows) {
  const Matrix& matrix = slabs.first;
  const cuuint64_t element = size_of(matrix.dtype);
  const cuuint64_t sizes[] = {cuuint64_t(matrix.columns), cuuint64_t(matrix.rows),
                              cuuint64_t(slabs.count)};
  const cuuint64_t strides[] = {matrix.row_stride * element, slabs.slab_stride * element};
  const cuuint32_t box[] = {cuuint32_t(kBoxRowBytes / element), cuuint32_t(box_rows), 1};
  const cuuint32_t every_element[] = {1, 1, 1};
  const auto type = element == 4 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32 : CU_TENSOR_MAP_DATA_TYPE_UINT16;
  CUtensorMap map;
  const auto encode = [&] {
    return encoder()(&map, type, 3, matrix.data, sizes, strides, box, every_element,
                     CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                     CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult result = encode();
  if (result == CUDA_ERROR_INVALID_CONTEXT) {
    // The runtime binds its context to a thread at that thread's first launch, and this may be
    // before.
    int device = 0;
    GPU_CHECK(cudaGetDevice(&device));
    GPU_CHECK(cudaSetDevice(device));
    result = encode();
  }
  if (result != CUDA_SUCCESS) {
    throw std::runtime_error("cuTensorMapEncodeTiled failed with error " + std::to_string(result));
  }
  return map;
}

CUtensorMap map_matrix(const Matrix& matrix, int box_rows) {
  return map_slabs({matrix, matrix.rows * matrix.row_stride, 1}, box_rows);
}

CUtensorMap map_token_windows(const Matrix& operand, int step_tokens) {
  return map_slabs({operand.row_range(0, step_tokens), operand.row_stride, operand.rows},
                   step_tokens);
}

}  // namespace fused_wgrad::sm90
