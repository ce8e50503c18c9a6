// Decides where a parameter's gradient goes: into a buffer, in place, or to autograd. Every layer
// asks a Slot, whether it is eager or compiled, in C++ or in Python.
//
// A slot is open for one call of a layer's backward. What lasts between calls is kept on the
// parameter and on its AccumulateGrad node, so it follows every copy, cast and swap of those.
#pragma once

#include <ATen/DeviceAccelerator.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/csrc/autograd/anomaly_mode.h>
#include <torch/csrc/autograd/graph_task.h>

#include <mutex>
#include <string>

#include "python.h"

namespace fused_wgrad {

class Slot {
 public:
  // `parameter` is undefined where its gradient is not required. The kernel will read `operand`.
  Slot(Tensor parameter, const Tensor& operand) : parameter_(std::move(parameter)) {
    if (!parameter_.defined()) return;
    wanted = true;
    if (const char* reason = check_pass(operand)) {
      obstacle = reason;
    } else if (wanted) {
      lock();
      obstacle = find_buffer(operand.scalar_type());
      if (!obstacle.empty()) close();
    }
  }

  // Whether this backward pass needs the gradient at all.
  bool wanted = false;
  // Why it must go to autograd, in the words that `report` prints. Empty if it need not.
  std::string obstacle;
  // Where to add it. A DTensor gets only its `main_grad`, and its layer finds the shard.
  Tensor buffer;
  // Whether the buffer holds nothing yet, and may hold NaN.
  bool overwrite = false;

  // Whether a kernel may write `buffer` with no check in Python, and nobody there to tell.
  bool is_direct() const {
    return buffer.defined() && !is_observed_ && is_plain(buffer) && !buffer.is_inference() &&
           buffer.device() == parameter_.device() && buffer.sizes() == parameter_.sizes() &&
           !torch::autograd::AnomalyMode::is_enabled() &&
           c10::impl::TorchDispatchModeTLS::stack_len() == 0;
  }

  // Call it once the buffer is written. Returns what backward is to return for the parameter.
  Tensor commit() {
    if (is_main_grad_) {
      const py::gil_scoped_acquire locked;
      return callback("commit_main_grad")(parameter_).cast<MaybeTensor>().value_or(Tensor());
    }
    if (buffer.defined()) parameter_.mutable_grad() = buffer;
    return {};
  }

  void close() {
    buffer.reset();
    if (lock_) lock_.unlock();
  }

 private:
  using Accumulator = decltype(torch::autograd::impl::try_get_grad_accumulator(Tensor()));

  // The obstacles that hold whatever buffer the parameter has.
  const char* check_pass(const Tensor& operand) {
    if (!parameter_.is_leaf()) return "it is computed from other tensors";
    if (!torch::autograd::get_current_node()) return "compiled autograd ran the backward pass";
    accumulator_ = torch::autograd::impl::try_get_grad_accumulator(parameter_);
    if (!torch::autograd::get_current_graph_task_nodes_in_graph()->count(accumulator_.get())) {
      return "its dtype or device has changed since the forward pass";
    }
    const auto& targets = *torch::autograd::get_current_graph_task_exec_info();
    const auto target = targets.find(accumulator_.get());
    if (target != targets.end() && target->second.captures_) {
      return "torch.autograd.grad asked for it";
    }
    wanted = parameter_.requires_grad() &&
             (targets.empty() || (target != targets.end() && target->second.needed_));
    if (!wanted) return nullptr;
    // Under create_graph, a compiled backward runs as the forward of another Function.
    if (at::GradMode::is_enabled() || !c10::AutogradState::get_tls_state().get_fw_grad_mode()) {
      return "the backward pass had create_graph=True";
    }
    return is_plain(operand) ? nullptr
                             : "the output's gradient is batched, sparse or a tensor subclass";
  }

  // Takes the lock under which autograd itself adds to `.grad`, so that threads lose nothing.
  void lock() {
    struct Access : Node {
      static std::mutex& mutex_of(Node& node) { return node.*&Access::mutex_; }
    };
    lock_ = std::unique_lock(Access::mutex_of(*accumulator_), std::try_to_lock);
    if (lock_) return;
    std::optional<py::gil_scoped_release> unlocked;  // the holder may be waiting for the GIL
    if (PyGILState_Check()) unlocked.emplace();
    lock_.lock();
  }

  std::string find_buffer(at::ScalarType operand) {
    if (const char* reason = ask_python()) return reason;
    if (!is_plain(parameter_)) return {};
    if (!is_main_grad_) buffer = parameter_.grad();
    at::ScalarType dtype = parameter_.grad_dtype().value_or(parameter_.scalar_type());
    if (!is_main_grad_ && buffer.defined()) {
      if (!is_writable(buffer)) return "its .grad is sparse, expanded or part of a graph";
      // Module.to casts a gradient with its parameter, whatever grad_dtype says.
      if (parameter_.grad_dtype() && buffer.scalar_type() != dtype) buffer = buffer.to(dtype);
    }
    if (buffer.defined()) dtype = buffer.scalar_type();
    if (dtype != at::kFloat && dtype != operand) {
      return c10::str("its gradient is torch.", c10::getDtypeNames(dtype).first,
                      ", and the layer's torch.", c10::getDtypeNames(operand).first);
    }
    if (!buffer.defined()) {
      buffer = at::empty_like(parameter_, dtype);
      overwrite = true;
    }
    return {};
  }

  // Hooks and `main_grad` are Python's objects, and may be set at any time. Without them, this
  // runs no Python code.
  const char* ask_python() {
    const py::gil_scoped_acquire locked;
    if (needs_gradient(accumulator_->tensor_pre_hooks())) return "it has a tensor hook";
    if (needs_gradient(accumulator_->pre_hooks())) return "its AccumulateGrad node has a pre-hook";

    static py::handle observers, main_grad, megatron_fsdp;  // never released
    if (!observers) {
      main_grad = PyUnicode_InternFromString("main_grad");
      megatron_fsdp = PyUnicode_InternFromString("__fsdp_param__");
      observers = callback("observers").release();
    }
    is_observed_ = py::len(observers) > 0;

    const py::object parameter = py::cast(parameter_);
    const auto attributes =
        py::reinterpret_steal<py::dict>(PyObject_GenericGetDict(parameter.ptr(), nullptr));
    if (!attributes) throw py::error_already_set();
    if (attributes.contains(main_grad) || attributes.contains(megatron_fsdp)) {
      if (!is_plain(parameter_) && attributes.contains(megatron_fsdp)) {
        return "it is a DTensor under Megatron's FSDP";
      }
      const py::object found = callback("open_main_grad")(parameter);
      is_main_grad_ = !found.is_none();
      if (is_main_grad_) std::tie(buffer, overwrite) = found.cast<std::pair<Tensor, bool>>();
    }
    if (parameter_.is_cuda()) {
      const std::optional<c10::Stream> own = accumulator_->stream();
      // A pre-hook may be the one that records a writer on another stream.
      if (own != at::accelerator::getCurrentStream(parameter_.get_device()) ||
          !accumulator_->pre_hooks().empty()) {
        callback("order_streams")(parameter, own);
      }
    }
    return nullptr;
  }

  static bool is_writable(const Tensor& grad) {
    return is_plain(grad) && !grad.requires_grad() &&
           std::find(grad.strides().begin(), grad.strides().end(), 0) == grad.strides().end();
  }

  Tensor parameter_;
  Accumulator accumulator_;
  std::unique_lock<std::mutex> lock_;
  bool is_main_grad_ = false, is_observed_ = false;
};

}  // namespace fused_wgrad
