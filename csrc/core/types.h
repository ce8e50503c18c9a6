// What the core knows of its caller: pointers, sizes, a stream and an allocator.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "gpu.h"

namespace fused_wgrad {

enum class DType : uint8_t { kFloat32, kFloat16, kBFloat16 };

// The widest access a thread makes, and the alignment that fast GEMM kernels ask of every row.
constexpr int kVectorBytes = 16;

constexpr int64_t size_of(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }
constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Elements that lie side by side in device memory.
struct Span {
  void* data;
  int64_t numel;
  DType dtype;
};

// Strides count elements.
struct Matrix {
  void* data;
  DType dtype;
  int64_t rows, columns;
  int64_t row_stride, column_stride;

  Matrix transposed() const { return {data, dtype, columns, rows, column_stride, row_stride}; }

  Matrix column_range(int64_t first, int64_t count) const {
    char* start = static_cast<char*>(data) + first * column_stride * size_of(dtype);
    return {start, dtype, rows, count, row_stride, column_stride};
  }

  Matrix row_range(int64_t first, int64_t count) const {
    return transposed().column_range(first, count).transposed();
  }

  bool is_row_major() const { return column_stride == 1 && row_stride >= columns; }

  bool has_aligned_rows() const {
    return is_row_major() && reinterpret_cast<uintptr_t>(data) % kVectorBytes == 0 &&
           row_stride * size_of(dtype) % kVectorBytes == 0;
  }
};

using Scratch = std::shared_ptr<void>;

// Where work runs. `device` must be the calling thread's current device.
struct Context {
  int device;
  gpu::Stream stream;
  // Returns memory aligned to 256 bytes, or throws. It is released while kernels that use it are
  // still queued, so it must be reused only in the order of `stream`.
  std::function<Scratch(size_t bytes)> allocate;

  // The SMs left after `margin` are set aside: at least one.
  int usable_sms(int margin) const {
    int count = 0;
    GPU_CHECK(GPU(DeviceGetAttribute)(&count, GPU_SM_COUNT, device));
    return count > margin ? count - margin : 1;
  }
};

}  // namespace fused_wgrad
