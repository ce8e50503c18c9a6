#include "spot_check.h"

#include "numeric.cuh"

namespace fused_wgrad {
namespace {

constexpr int kSamples = 256;

__device__ double element_of(const Matrix& matrix, int64_t row, int64_t column) {
  return with_type(matrix.dtype, [&](auto element) {
    const auto* data = static_cast<const decltype(element)*>(matrix.data);
    return static_cast<float>(data[row * matrix.row_stride + column * matrix.column_stride]);
  });
}

// Errors allowed, as shares of the terms' size and of the result.
struct Tolerance {
  float summing, rounding;
};

// A warp for each sample. They run from the first row to the last, and jump about the columns.
__global__ void check_samples(Matrix input, Matrix grad_output, Matrix product, Tolerance tolerance,
                              int* is_wrong) {
  constexpr int kColumnStep = 101;  // has no factor in common with kSamples
  const int64_t row = blockIdx.x * (product.rows - 1) / (kSamples - 1);
  const int64_t column =
      blockIdx.x * kColumnStep % kSamples * (product.columns - 1) / (kSamples - 1);
  double sum = 0, squares = 0;
#pragma unroll 8
  for (int64_t token = lane_index(); token < input.rows; token += kWarpSize) {
    const double term = element_of(grad_output, token, row) * element_of(input, token, column);
    sum += term;
    squares += term * term;
  }
  sum = warp_reduce(sum, Sum{});
  squares = warp_reduce(squares, Sum{});
  const double smallest = product.dtype == DType::kFloat16 ? 0x1p-24 : 0x1p-100;
  const double allowed =
      tolerance.summing * (sqrt(squares) + fabs(sum)) + tolerance.rounding * fabs(sum) + smallest;
  // An overflow says nothing of the kernel.
  const bool fits = sqrt(squares) + fabs(sum) < (product.dtype == DType::kFloat16 ? 6e4 : 1e30);
  if (fits && !(fabs(element_of(product, row, column) - sum) <= allowed)) *is_wrong = 1;
}

}  // namespace

void spot_check(const WgradProblem& problem, int* is_wrong, gpu::Stream stream) {
  // Tensor cores truncate the running sum once in 16 tokens, or in 8 with TF32's short operands.
  const bool is_tf32 = problem.allow_tf32 && problem.input.dtype == DType::kFloat32;
  const float summing = 0x1p-14f + problem.tokens() * 0x1p-26f + (is_tf32 ? 0x1p-7f : 0);
  const float rounding = problem.main_grad.dtype == DType::kFloat32 ? 0 : 0x1p-8f;
  check_samples<<<kSamples, kWarpSize, 0, stream>>>(
      problem.input, problem.grad_output, problem.main_grad, {summing, rounding}, is_wrong);
  GPU_CHECK(GPU(GetLastError)());
}

}  // namespace fused_wgrad
