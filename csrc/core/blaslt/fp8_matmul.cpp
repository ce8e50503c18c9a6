// The libraries compute output^T = right @ left^T: A is `right`, transposed, and B is `left`. That
// is the one arrangement that their FP8 kernels take.
#include <array>

#include "../fp8.h"
#include "../lru_cache.h"
#include "../tuning.h"
#include "blaslt.h"
#include "lt_handle.h"
#include "lt_objects.h"

namespace fused_wgrad {
namespace {

using Key = std::array<int64_t, 13>;

// Never destroyed: at exit, the library may be gone before it.
auto& algorithms = *new LruCache<Key, LtAlgorithm>(blaslt::kMostPlans);

Key key_of(const Fp8Product& product, int device) {
  const Matrix& output = product.output;
  return {device,
          output.rows,
          output.columns,
          product.left.columns,
          output.row_stride,
          static_cast<int64_t>(output.dtype),
          static_cast<int64_t>(product.left.format),
          product.overwrite,
          product.fast_accumulation,
          product.bias ? alignment_of(product.bias) : 0,
          alignment_of(product.left.data),
          alignment_of(product.right.data),
          alignment_of(output.data)};
}

Owned<LT(MatrixLayout_t)> describe(const Fp8Matrix& matrix) {
  auto type = GPU_TYPE(8F_E4M3);
#ifdef FUSED_WGRAD_ROCM
  if (matrix.format == Fp8Format::kE4M3Fnuz) type = GPU_TYPE(8F_E4M3_FNUZ);
#else
  if (matrix.format != Fp8Format::kE4M3) throw std::invalid_argument("fnuz formats are AMD's");
#endif
  return describe_rows(type, matrix.rows, matrix.columns, matrix.columns);
}

// It holds the call's own pointers, so each call makes one.
Owned<LT(MatmulDesc_t)> operation_of(const Fp8Product& product) {
  LT(MatmulDesc_t) operation;
  GPU_CHECK(LT(MatmulDescCreate)(&operation, BLAS_CONST(COMPUTE_32F), GPU_TYPE(32F)));
  Owned<LT(MatmulDesc_t)> owner(operation, LT(MatmulDescDestroy));
  set(operation, LT_CONST(MATMUL_DESC_TRANSA), BLAS_CONST(OP_T));
  set(operation, LT_CONST(MATMUL_DESC_TRANSB), BLAS_CONST(OP_N));
  set(operation, LT_CONST(MATMUL_DESC_A_SCALE_POINTER), product.right.scale);
  set(operation, LT_CONST(MATMUL_DESC_B_SCALE_POINTER), product.left.scale);
  if (product.bias != nullptr) {
    set(operation, LT_CONST(MATMUL_DESC_EPILOGUE), LT_CONST(EPILOGUE_BIAS));
    set(operation, LT_CONST(MATMUL_DESC_BIAS_POINTER), product.bias);
    set(operation, LT_CONST(MATMUL_DESC_BIAS_DATA_TYPE), library_type(product.output.dtype));
  }
#ifndef FUSED_WGRAD_ROCM
  set<int8_t>(operation, LT_CONST(MATMUL_DESC_FAST_ACCUM), product.fast_accumulation);
#endif
  return owner;
}

}  // namespace

bool multiply(const Fp8Product& product, const Context& context) {
  const LT(Handle_t) handle = lt_handle(context);
  if (handle == nullptr) return false;
  const Matrix& output = product.output;
  const auto operation = operation_of(product);
  const auto a = describe(product.right), b = describe(product.left);
  const auto d =
      describe_rows(library_type(output.dtype), output.rows, output.columns, output.row_stride);

  const Key key = key_of(product, context.device);
  std::optional<LtAlgorithm> algorithm = algorithms.find(key);
  if (!algorithm) {
    const RelaxedCapture relaxed;
    const auto preference = preference_for(product.right.data, product.left.data, output);
    LtAlgorithm best;
    int found = 0;
    const auto status =
        LT(MatmulAlgoGetHeuristic)(handle, operation.get(), a.get(), b.get(), d.get(), d.get(),
                                   preference.get(), 1, &best, &found);
    if (status != BLAS_CONST(STATUS_SUCCESS) || found == 0) return false;
    algorithm = algorithms.put_if_absent(key, best);
  }

  const float alpha = 1.0f, beta = product.overwrite ? 0.0f : 1.0f;
  const size_t bytes = algorithm->workspaceSize;
  const Scratch workspace = bytes > 0 ? context.allocate(bytes) : nullptr;
  const auto status =
      LT(Matmul)(handle, operation.get(), &alpha, product.right.data, a.get(), product.left.data,
                 b.get(), &beta, output.data, d.get(), output.data, d.get(), &algorithm->algo,
                 workspace.get(), bytes, context.stream);
  if (is_refusal(status)) return false;
  gpu::check(status, "the Lt library's FP8 matmul");
  return true;
}

}  // namespace fused_wgrad
