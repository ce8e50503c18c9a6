// The weight-gradient GEMM on tensors, for the Function in C++.
#pragma once

#include "tensors.h"

namespace fused_wgrad {

// Whether it is a plain tensor on a GPU, whose elements fill a range of memory.
bool is_ordinary(const Tensor& tensor);

// Runs the usual call, which is plainly right, without the checks in Python: they take longer than
// the launch. For any other call it writes nothing, and those checks decide.
Outcome wgrad_if_usual(const Tensor& input, const Tensor& grad_output, const Tensor& main_grad,
                       const MaybeTensor& bias_grad, const MaybeTensor& sq_norm, bool overwrite,
                       Backend backend, int sm_margin);

}  // namespace fused_wgrad
