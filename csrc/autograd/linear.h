// The linear layer's autograd Function, and its operator for a compiled backward. In a small layer,
// Python would take longer than the GEMMs do.
#pragma once

#include <ATen/SavedTensorHooks.h>
#include <ATen/autocast_mode.h>

#include "compiled.h"
#include "eager.h"

namespace fused_wgrad {

inline Tensor as_rows(const Tensor& tensor) {
  return tensor.dim() == 2 ? tensor : tensor.reshape({-1, tensor.size(-1)});
}

// One backward call. A parameter is undefined unless it requires a gradient.
struct LinearGradients {
  Tensor weight, bias, input, grad_output;
  bool transposed;  // the weight is (in, out)

  // Returns what backward is to return for the weight and the bias.
  std::pair<Tensor, Tensor> accumulate() const {
    {
      Slot to_weight(weight, grad_output), to_bias(bias, grad_output);
      if (to_weight.is_direct() && (to_bias.is_direct() || !to_bias.wanted)) {
        const at::AutoDispatchBelowAutograd no_graph;
        write(to_weight, to_bias);
        return {to_weight.commit(), to_bias.commit()};
      }
    }
    const py::gil_scoped_acquire locked;
    const auto [for_weight, for_bias] =
        callback("linear_gradients")(weight, bias, input, grad_output, transposed)
            .cast<std::pair<MaybeTensor, MaybeTensor>>();
    return {for_weight.value_or(Tensor()), for_bias.value_or(Tensor())};
  }

 private:
  void write(const Slot& to_weight, const Slot& to_bias) const {
    const Tensor &left = transposed ? input : grad_output,
                 &right = transposed ? grad_output : input;
    // The GEMM can sum its left operand on the way.
    const bool offers_bias = to_bias.wanted && !transposed &&
                             to_bias.overwrite == to_weight.overwrite &&
                             to_bias.buffer.scalar_type() == at::kFloat;
    Launched launched = Launched::kNothing;
    if (const Kernels* kernels = gpu_kernels) {
      launched = kernels->wgrad(right, left, to_weight.buffer,
                                offers_bias ? MaybeTensor(to_bias.buffer) : std::nullopt,
                                to_weight.overwrite);
    }
    if (launched == Launched::kNothing) {
      const py::gil_scoped_acquire locked;
      callback("wgrad")(right, left, to_weight.buffer, py::arg("overwrite") = to_weight.overwrite);
    }
    if (!to_bias.wanted || (offers_bias && launched == Launched::kProductAndBias)) return;
    const auto dtype = c10::promoteTypes(grad_output.scalar_type(), at::kFloat);
    const Tensor sums = as_rows(grad_output).sum(0, false, dtype);
    to_bias.overwrite ? to_bias.buffer.copy_(sums) : to_bias.buffer.add_(sums);
  }
};

// The weight as the forward GEMM reads it, (out, in). A bare tensor would get an edge in the graph.
struct Operand {
  Tensor tensor;
  bool transposed;  // the weight itself is (in, out)
  bool defers_product;

  Tensor multiply(const Tensor& input, const MaybeTensor& bias) const {
    // Keeps the result from counting as a view, which could not be changed in place.
    const at::AutoDispatchBelowADInplaceOrView untracked;
    return at::linear(input, tensor, bias ? MaybeTensor(bias->detach()) : std::nullopt);
  }

  // It has the product's shape and dtype, and one element of memory.
  Tensor placeholder(const Tensor& input) const {
    at::DimVector sizes(input.sizes());
    sizes.back() = tensor.size(0);
    return at::empty_strided(sizes, at::DimVector(sizes.size(), 0), tensor.options());
  }
};

struct FusedLinear : torch::autograd::Function<FusedLinear> {
  enum Edge { kInput, kWeight, kBias };

  static Tensor forward(AutogradContext* context, const Tensor& input, const Tensor& weight,
                        const MaybeTensor& bias, const Operand& operand) {
    // The same two as the Function in Python saves: a checkpoint may be recomputed by the other.
    context->save_for_backward({input, input.requires_grad() ? operand.tensor : Tensor()});
    context->saved_data["weight"] = weight;
    context->saved_data["bias"] = bias && bias->requires_grad() ? bias : std::nullopt;
    context->saved_data["transposed"] = operand.transposed;
    context->set_materialize_grads(false);
    return operand.defers_product ? operand.placeholder(input) : operand.multiply(input, bias);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_outputs) {
    variable_list gradients(4);
    if (!grad_outputs[0].defined()) return gradients;
    const variable_list saved = context->get_saved_variables();
    const LinearGradients layer{context->saved_data["weight"].toTensor(),
                                context->saved_data["bias"].toOptional<Tensor>().value_or(Tensor()),
                                as_rows(saved[0]), as_rows(grad_outputs[0]),
                                context->saved_data["transposed"].toBool()};
    if (saved[1].defined() && context->needs_input_grad(kInput)) {
      Tensor operand = saved[1];
      if (at::GradMode::is_enabled()) {  // double backward must reach the weight
        operand = (layer.transposed ? layer.weight.t() : layer.weight).to(operand.scalar_type());
      }
      gradients[kInput] = at::_unsafe_view(layer.grad_output.mm(operand), saved[0].sizes());
    }
    std::tie(gradients[kWeight], gradients[kBias]) = layer.accumulate();
    release_parameters(context);
    return gradients;
  }
};

// Takes any objects, and returns None for a call that is not plainly one to fuse.
inline MaybeTensor try_linear(py::handle given_input, py::handle given_weight,
                              py::handle given_bias, bool transposed) {
  const Tensor *input = plain_tensor(given_input), *weight = trained_matrix(given_weight),
               *offset = plain_tensor(given_bias);
  if (!input || !weight || input->dim() == 0 || !is_eager_pass() ||
      !(offset ? offset->sizes() == weight->sizes().slice(transposed, 1) : given_bias.is_none())) {
    return std::nullopt;
  }
  const py::gil_scoped_release unlocked;
  const c10::DeviceType device = weight->device().type();
  Tensor rows = *input, matrix = *weight;
  if (at::autocast::is_autocast_enabled(device)) {
    const at::ScalarType dtype = at::autocast::get_autocast_dtype(device);
    rows = at::autocast::cached_cast(dtype, rows, device);
    matrix = at::autocast::cached_cast(dtype, matrix, device).detach();
  }
  const MaybeTensor bias = offset ? MaybeTensor(*offset) : std::nullopt;
  // A Function's tensors are saved after its forward. Checkpointing stops recomputing at the last
  // tensor saved, so multiplying after that spares a block's last GEMM, as in stock.
  const bool recomputes = torch::autograd::get_current_graph_task_id() != -1 &&
                          at::SavedTensorDefaultHooks::get_hooks().has_value();
  const Operand operand{transposed ? matrix.detach().t() : matrix, transposed, recomputes};
  const Tensor output = FusedLinear::apply(rows, *weight, bias, operand);
  if (recomputes) output.set_data(operand.multiply(rows, bias));
  return output;
}

// _layers/_compiled.py says what the last two arguments are for.
inline void linear_backward(const MaybeTensor& saved_weight, const MaybeTensor& saved_bias,
                            const Tensor& input, const Tensor& grad_output, bool transposed,
                            const MaybeTensor& /*tangent*/, int64_t /*call*/) {
  const at::NoGradGuard no_graph;
  const GraphInput weight(saved_weight), bias(saved_bias);
  const auto [for_weight, for_bias] =
      LinearGradients{weight.parameter, bias.parameter, input, grad_output, transposed}
          .accumulate();
  weight.hand_over(for_weight);
  bias.hand_over(for_bias);
}

}  // namespace fused_wgrad
