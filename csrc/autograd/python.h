// What backward reads from Python, and the functions there that it calls.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/csrc/autograd/python_hook.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <cstring>

#include "kernels.h"

namespace fused_wgrad {

using at::Tensor;
using MaybeTensor = std::optional<Tensor>;
using torch::autograd::AutogradContext;
using torch::autograd::Node;
using torch::autograd::variable_list;

inline std::atomic<const Kernels*> gpu_kernels{nullptr};

// A name in _layers/_callbacks.py. Hold the GIL.
inline py::object callback(const char* name) {
  static py::handle module;  // never released
  if (!module) module = py::module_::import("fused_wgrad._layers._callbacks").release();
  return module.attr(name);
}

// False for subclasses, for the wrappers of vmap and its kin, and for sparse and nested tensors.
inline bool is_plain(const Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_nested() && tensor.has_storage() &&
         (tensor.key_set() & at::kTensorSubclassLike).empty();
}

// Whether one of these autograd hooks may read or replace the gradient. Python keeps its hooks in a
// dict, which outlives them, and ours there are marked passive. Hold the GIL.
template <typename Hooks>
bool needs_gradient(const Hooks& hooks) {
  using torch::autograd::PyFunctionPreHook, torch::autograd::PyFunctionTensorPreHook;
  for (const auto& pointer : hooks) {
    // Torch does not export these two types, so dynamic_cast would not link.
    const auto& hook = *pointer;
    const char* type = typeid(hook).name();
    py::handle dict;
    if (std::strstr(type, "PyFunctionPreHook")) {
      dict = static_cast<const PyFunctionPreHook&>(hook).dict;
    } else if (std::strstr(type, "PyFunctionTensorPreHook")) {
      dict = static_cast<const PyFunctionTensorPreHook&>(hook).dict;
    } else {
      return true;
    }
    for (const auto [key, function] : py::reinterpret_borrow<py::dict>(dict)) {
      if (!py::getattr(function, "fused_wgrad_passive", py::none()).is(py::bool_(true)))
        return true;
    }
  }
  return false;
}

}  // namespace fused_wgrad
