// What the Functions in C++ share. They add a gradient by themselves only where `routine`, in
// _grads/_destination.py, hands them the buffer. Every other case goes to a `Destination`.
#pragma once

#include <ATen/DeviceAccelerator.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/custom_function.h>

#include "wgrad.h"

namespace fused_wgrad {

// The node of the running backward. Compiled autograd has none.
template <typename Function>
const torch::autograd::Node* node_of(const torch::autograd::AutogradContext* context) {
  const auto running = torch::autograd::get_current_node();
  const auto* node = dynamic_cast<torch::autograd::CppNode<Function>*>(running.get());
  return node != nullptr && &node->ctx_ == context ? node : nullptr;
}

inline bool is_plain_backward() {
  return !at::GradMode::is_enabled() &&
         torch::autograd::get_current_graph_task_exec_info()->empty();
}

inline py::object from_python(const char* name) {
  static py::handle module;  // guarded by the GIL, and never released
  if (!module) module = py::module_::import("fused_wgrad._layers._native").release();
  return module.attr(name);
}

// Whether all that autograd would do with the parameter's gradient is to add it, on this stream.
// Python cannot see these.
inline bool only_adds(torch::autograd::Node& accumulator, const Tensor& parameter) {
  return parameter.is_cuda() && parameter.is_leaf() && parameter.requires_grad() &&
         accumulator.pre_hooks().empty() && accumulator.tensor_pre_hooks().empty() &&
         accumulator.stream() == at::accelerator::getCurrentStream(parameter.get_device());
}

struct Target {
  Tensor buffer;
  bool is_new_grad;
};

// Asks `routine`, which answers with a buffer, the dtype of a new `.grad`, or None. Hold the GIL.
inline std::optional<Target> routine_target(const Tensor& parameter) {
  const py::object answer = from_python("routine")(parameter);
  if (answer.is_none()) return std::nullopt;
  if (THPDtype_Check(answer.ptr())) {
    return Target{at::empty_like(parameter, answer.cast<at::ScalarType>()), true};
  }
  const Tensor& buffer = THPVariable_Unpack(answer.ptr());
  const bool fits = is_ordinary(buffer) && buffer.device() == parameter.device() &&
                    buffer.sizes() == parameter.sizes();
  return fits ? std::optional(Target{buffer, false}) : std::nullopt;
}

}  // namespace fused_wgrad
