// The GPU kernels as the autograd extension calls them.
#pragma once

#include "../autograd/kernels.h"
#include "tensors.h"

namespace fused_wgrad {

// Whether it is a plain tensor on a GPU, whose elements fill a range of memory.
bool is_dense_on_gpu(const Tensor& tensor);

// Python acts on any FUSED_WGRAD_BACKEND but the default.
bool backend_is_default();

Launched wgrad_for_autograd(const Tensor& input, const Tensor& grad_output, const Tensor& gradient,
                            const MaybeTensor& bias_grad, bool overwrite);

bool add_rows_for_autograd(const Tensor& rows, const Tensor& ids, const Tensor& table,
                           bool overwrite, int64_t skipped_id);

bool grouped_wgrad_for_autograd(const Tensor& input, const Tensor& grad_output,
                                const Tensor& gradients, const Tensor& ends, bool overwrite);

void zero_rows_past(const Tensor& matrix, const Tensor& ends);

void quantize_into(const Tensor& source, const MaybeTensor& largest, const Tensor& copy,
                   const Tensor& transposed, const Tensor& scale);

bool multiply_fp8(const Tensor& left, const Tensor& left_scale, const Tensor& right,
                  const Tensor& right_scale, const Tensor& output, const MaybeTensor& bias,
                  bool overwrite, bool fast_accumulation);

Queue current_queue(const Tensor& tensor);

}  // namespace fused_wgrad
