// Which eager calls the Functions in C++ take. Any other goes to the Functions in Python, which
// make the calls that a mode or a tensor subclass must see.
#pragma once

#include "python.h"

namespace fused_wgrad {

// Modes, transforms, tracers and inference mode each change the thread's dispatch keys.
inline bool has_no_modes() {
  return c10::impl::tls_local_dispatch_key_set().included_ == c10::default_included_set &&
         !at::impl::torch_function_mode_enabled();
}

inline bool is_eager_pass() {
  return at::GradMode::is_enabled() && has_no_modes() &&
         !torch::autograd::ForwardADLevel::try_get_by_idx(0);
}

// Null unless `object` is a plain tensor.
inline const Tensor* plain_tensor(py::handle object) {
  if (!THPVariable_CheckExact(object.ptr())) return nullptr;
  const Tensor& tensor = THPVariable_Unpack(object.ptr());
  return is_plain(tensor) && (tensor.is_cuda() || tensor.is_cpu()) ? &tensor : nullptr;
}

inline const Tensor* trained_matrix(py::handle object) {
  const Tensor* weight = plain_tensor(object);
  const bool fits = weight && weight->requires_grad() && weight->is_leaf() && weight->dim() == 2 &&
                    weight->numel() > 0 && weight->is_floating_point() && weight->itemsize() > 1;
  return fits ? weight : nullptr;
}

// swap_tensors refuses a parameter that a spent graph still holds.
inline void release_parameters(AutogradContext* context) {
  if (torch::autograd::get_current_node() &&
      !torch::autograd::get_current_graph_task_keep_graph()) {
    context->saved_data.clear();
  }
}

}  // namespace fused_wgrad
