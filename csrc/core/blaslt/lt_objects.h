// The Lt library's descriptors, as every kind of product uses them.
#pragma once

#include <memory>
#include <type_traits>

#include "../types.h"

namespace fused_wgrad {

using LtAlgorithm = LT(MatmulHeuristicResult_t);

template <typename Pointer>
using Owned = std::shared_ptr<std::remove_pointer_t<Pointer>>;

inline auto library_type(DType dtype) {
  if (dtype == DType::kFloat32) return GPU_TYPE(32F);
  return dtype == DType::kFloat16 ? GPU_TYPE(16F) : GPU_TYPE(16BF);
}

template <typename T>
void set(LT(MatmulDesc_t) operation, LT(MatmulDescAttributes_t) name, T value) {
  GPU_CHECK(LT(MatmulDescSetAttribute)(operation, name, &value, sizeof(value)));
}

// The libraries are column-major, so they see a row-major matrix transposed.
template <typename Type>
Owned<LT(MatrixLayout_t)> describe_rows(Type type, int64_t rows, int64_t columns, int64_t stride) {
  LT(MatrixLayout_t) layout;
  GPU_CHECK(LT(MatrixLayoutCreate)(&layout, type, columns, rows, stride));
  return {layout, LT(MatrixLayoutDestroy)};
}

// What the heuristic is to know of the operands at `a` and `b`, and of the output.
Owned<LT(MatmulPreference_t)> preference_for(const void* a, const void* b, const Matrix& output);

// Whether the library turned a call down, with nothing written.
bool is_refusal(BLAS(Status_t) status);

}  // namespace fused_wgrad
