// The GPU kernels that backward launches without Python. The GPU extension fills this in, so the
// code in this folder needs no GPU toolkit, and is the same binary for CPU and GPU tensors.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>

namespace fused_wgrad {

enum class Launched { kNothing, kProduct, kProductAndBias };

// The current stream, and the graph capture that it is part of, or zero.
using Queue = std::pair<uintptr_t, uint64_t>;

// Each writes nothing unless it can take the tensors as they lie.
struct Kernels {
  // False if FUSED_WGRAD_BACKEND asks for anything but the default.
  bool (*are_enabled)();
  // gradient (+)= grad_output^T @ input, and grad_output's column sums into `bias_grad`.
  Launched (*wgrad)(const at::Tensor& input, const at::Tensor& grad_output,
                    const at::Tensor& gradient, const std::optional<at::Tensor>& bias_grad,
                    bool overwrite);
  // table[ids[i]] += rows[i].
  bool (*add_rows)(const at::Tensor& rows, const at::Tensor& ids, const at::Tensor& table,
                   bool overwrite, int64_t skipped_id);
  // `wgrad` for each group of rows, which end at `ends`. The operands are contiguous.
  bool (*grouped_wgrad)(const at::Tensor& input, const at::Tensor& grad_output,
                        const at::Tensor& gradients, const at::Tensor& ends, bool overwrite);
  // matrix[ends[-1]:] = 0, for a contiguous matrix and int32 `ends`.
  void (*zero_rows_past)(const at::Tensor& matrix, const at::Tensor& ends);
  // As in core/fp8.h, for packed tensors. A layout that is not wanted has no elements.
  void (*quantize)(const at::Tensor& source, const std::optional<at::Tensor>& largest,
                   const at::Tensor& copy, const at::Tensor& transposed, const at::Tensor& scale);
  bool (*multiply_fp8)(const at::Tensor& left, const at::Tensor& left_scale,
                       const at::Tensor& right, const at::Tensor& right_scale,
                       const at::Tensor& output, const std::optional<at::Tensor>& bias,
                       bool overwrite, bool fast_accumulation);
  Queue (*current_queue)(const at::Tensor& tensor);
};

}  // namespace fused_wgrad
