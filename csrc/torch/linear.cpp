// The fused layer's autograd Function for GPU tensors. In a small layer, Python's takes longer than
// the GEMMs do.
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/autocast_mode.h>

#include "routine.h"

namespace fused_wgrad {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::Node;
using torch::autograd::variable_list;

// The Function's differentiable arguments, in order.
enum Edge { kInput, kWeight, kBias };

Tensor rows(const Tensor& tensor) {
  return tensor.dim() == 2 ? tensor : tensor.reshape({-1, tensor.size(-1)});
}

// One backward call. Both operands have a row for each token.
struct Layer {
  Tensor input, grad_output, weight;
  MaybeTensor bias;  // if it is trained
  bool transposed;   // the weight is (in, out)

  const Tensor& left() const { return transposed ? input : grad_output; }
  const Tensor& right() const { return transposed ? grad_output : input; }

  Outcome multiply(const Tensor& target, const MaybeTensor& bias_target, bool overwrite) const {
    return wgrad_if_usual(right(), left(), target, bias_target, std::nullopt, overwrite,
                          Backend::kAuto, 0);
  }

  Tensor bias_gradient() const {
    return grad_output.sum(0, false, c10::promoteTypes(grad_output.scalar_type(), at::kFloat));
  }
};

// For the weight and the bias.
using Pair = std::pair<MaybeTensor, MaybeTensor>;

// Returns false, with nothing written, for any but the routine case.
bool accumulate_if_routine(const Layer& layer, Node* weight_accumulator, Node* bias_accumulator) {
  const auto adds = [](Node* accumulator, const Tensor& parameter) {
    return accumulator != nullptr && only_adds(*accumulator, parameter);
  };
  if (!is_plain_backward() || !adds(weight_accumulator, layer.weight) ||
      (layer.bias && !adds(bias_accumulator, *layer.bias))) {
    return false;
  }
  std::optional<Target> weight, bias;
  {
    const py::gil_scoped_acquire locked;
    weight = routine_target(layer.weight);
    if (weight && layer.bias) bias = routine_target(*layer.bias);
  }
  if (!weight || (layer.bias && !bias)) return false;

  // The GEMM sums its left operand.
  const bool offers_bias = bias && !layer.transposed && bias->is_new_grad == weight->is_new_grad &&
                           bias->buffer.scalar_type() == at::kFloat;
  const Outcome outcome = layer.multiply(
      weight->buffer, offers_bias ? MaybeTensor(bias->buffer) : std::nullopt, weight->is_new_grad);
  if (outcome == Outcome::kUnsupported) return false;
  if (weight->is_new_grad) layer.weight.mutable_grad() = weight->buffer;
  if (!bias) return true;
  const bool has_bias = offers_bias && outcome == Outcome::kWithExtras;
  if (bias->is_new_grad) {
    layer.bias->mutable_grad() =
        has_bias ? bias->buffer : layer.bias_gradient().to(bias->buffer.scalar_type());
  } else if (!has_bias) {
    bias->buffer.add_(layer.bias_gradient());
  }
  return true;
}

Pair decided_in_python(const Layer& layer) {
  const py::gil_scoped_acquire locked;
  return from_python("gradients_of_running_node")(layer.input, layer.grad_output, layer.weight,
                                                  layer.bias, layer.transposed)
      .cast<Pair>();
}

// Compiled autograd runs backward without the graph, so nothing can be written in place.
Pair ordinary_gradients(const Layer& layer) {
  const py::gil_scoped_acquire locked;
  return {from_python("wide_product")(layer.right(), layer.left()).cast<Tensor>(),
          layer.bias ? MaybeTensor(layer.bias_gradient()) : std::nullopt};
}

// The weight as the forward GEMM reads it, (out, in). A bare tensor would get an edge in the graph.
struct Operand {
  Tensor tensor;
  bool transposed;  // the weight itself is (in, out)
  bool defers_product;
};

Tensor product(const Tensor& input, const Operand& operand, const MaybeTensor& bias) {
  // Keeps the result from counting as a view, which could not be changed in place.
  const at::AutoDispatchBelowADInplaceOrView untracked;
  return at::linear(input, operand.tensor, bias ? MaybeTensor(bias->detach()) : std::nullopt);
}

// It has the product's shape and dtype, and one element of memory.
Tensor stand_in_for_product(const Tensor& input, const Operand& operand) {
  at::DimVector sizes(input.sizes());
  sizes.back() = operand.tensor.size(0);
  return at::empty_strided(sizes, at::DimVector(sizes.size(), 0), operand.tensor.options());
}

}  // namespace

struct FusedLinear : torch::autograd::Function<FusedLinear> {
  static Tensor forward(AutogradContext* context, const Tensor& input, const Tensor& weight,
                        const MaybeTensor& bias, const Operand& operand) {
    // The same two as the Function in Python saves: a checkpoint may be recomputed by the other.
    context->save_for_backward({input, input.requires_grad() ? operand.tensor : Tensor()});
    context->saved_data["weight"] = weight;
    context->saved_data["bias"] = bias && bias->requires_grad() ? bias : std::nullopt;
    context->saved_data["transposed"] = operand.transposed;
    context->set_materialize_grads(false);
    return operand.defers_product ? stand_in_for_product(input, operand)
                                  : product(input, operand, bias);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_outputs) {
    variable_list gradients(4);
    if (!grad_outputs[0].defined()) return gradients;
    const variable_list saved = context->get_saved_variables();
    const Layer layer{rows(saved[0]), rows(grad_outputs[0]),
                      context->saved_data["weight"].toTensor(),
                      context->saved_data["bias"].toOptional<Tensor>(),
                      context->saved_data["transposed"].toBool()};

    if (saved[1].defined() && context->needs_input_grad(kInput)) {
      Tensor operand = saved[1];
      if (at::GradMode::is_enabled()) {  // double backward must reach the weight
        operand = (layer.transposed ? layer.weight.t() : layer.weight).to(operand.scalar_type());
      }
      gradients[kInput] = layer.grad_output.mm(operand).view(saved[0].sizes());
    }

    const Node* node = node_of<FusedLinear>(context);
    const bool has_graph = node != nullptr;
    const auto accumulator = [node](Edge edge) { return node->next_edge(edge).function.get(); };
    if (!has_graph || !accumulate_if_routine(layer, accumulator(kWeight),
                                             layer.bias ? accumulator(kBias) : nullptr)) {
      const auto [weight, bias] = has_graph ? decided_in_python(layer) : ordinary_gradients(layer);
      gradients[kWeight] = weight.value_or(Tensor());
      gradients[kBias] = bias.value_or(Tensor());
    }
    // swap_tensors refuses a parameter that a spent graph still holds.
    if (has_graph && !torch::autograd::get_current_graph_task_keep_graph()) {
      context->saved_data.clear();
    }
    return gradients;
  }
};

namespace {

// Modes, transforms, tracers and inference mode each change the thread's dispatch keys.
bool is_plain_forward() {
  return at::GradMode::is_enabled() &&
         c10::impl::tls_local_dispatch_key_set().included_ == c10::default_included_set &&
         !at::impl::torch_function_mode_enabled() &&
         !torch::autograd::ForwardADLevel::try_get_by_idx(0);
}

const Tensor* plain(py::handle object) {
  if (!THPVariable_CheckExact(object.ptr())) return nullptr;
  const Tensor& tensor = THPVariable_Unpack(object.ptr());
  const bool is_plain = tensor.is_cuda() && dtype_of(tensor) && tensor.layout() == at::kStrided &&
                        !tensor.is_nested() && !at::isTensorSubclassLike(tensor);
  return is_plain ? &tensor : nullptr;
}

bool is_recomputing() {
  return torch::autograd::get_current_graph_task_id() != -1 &&
         at::SavedTensorDefaultHooks::get_hooks().has_value();
}

Tensor linear(const Tensor& input, const Tensor& weight, const MaybeTensor& bias,
              const MaybeTensor& cast_weight, bool transposed) {
  const bool recomputes = is_recomputing();
  const py::gil_scoped_release unlocked;
  const c10::DeviceType device = weight.device().type();
  const auto cast = [&](const Tensor& tensor) {
    if (!at::autocast::is_autocast_enabled(device)) return tensor;
    return at::autocast::cached_cast(at::autocast::get_autocast_dtype(device), tensor, device);
  };
  const Tensor cast_input = cast(input),
               matrix = cast_weight ? *cast_weight : cast(weight).detach();
  // A Function's tensors are saved after its forward. Checkpointing stops recomputing at the last
  // tensor saved, so multiplying after that spares a block's last GEMM, as in stock.
  const Operand operand{transposed ? matrix.t() : matrix, transposed,
                        recomputes && input.dim() > 0};
  const Tensor output = FusedLinear::apply(cast_input, weight, bias, operand);
  if (operand.defers_product) output.set_data(product(cast_input, operand, bias));
  return output;
}

bool are_usual_parameters(py::handle weight, py::handle bias, bool transposed) {
  const Tensor *matrix = plain(weight), *offset = plain(bias);
  return matrix && matrix->requires_grad() && matrix->is_leaf() && matrix->dim() == 2 &&
         matrix->numel() > 0 &&
         (offset ? offset->sizes() == matrix->sizes().slice(transposed, 1) : bias.is_none());
}

MaybeTensor maybe(py::handle tensor) {
  return tensor.is_none() ? std::nullopt : MaybeTensor(THPVariable_Unpack(tensor.ptr()));
}

// Takes any objects, and gives nothing for a call that is not plainly one to fuse. Python's checks
// would cost a small layer more than fusing saves. `cast_weight` is the weight's kept 16-bit cast.
MaybeTensor linear_if_usual(py::handle input, py::handle weight, py::handle bias,
                            const MaybeTensor& cast_weight, bool transposed) {
  const Tensor* x = plain(input);
  if (!x || !are_usual_parameters(weight, bias, transposed) || !is_plain_forward()) {
    return std::nullopt;
  }
  return linear(*x, *plain(weight), maybe(bias), cast_weight, transposed);
}

// For a compiled backward, which has found the parameters among its node's leaves.
bool add_linear_gradients_if_routine(py::handle input, py::handle grad_output, py::handle weight,
                                     py::handle bias, bool transposed) {
  const Tensor *x = plain(input), *dy = plain(grad_output);
  if (!x || !dy || !are_usual_parameters(weight, bias, transposed)) return false;
  const Layer layer{rows(*x), rows(*dy), *plain(weight), maybe(bias), transposed};
  const py::gil_scoped_release unlocked;
  using torch::autograd::impl::try_get_grad_accumulator;
  return accumulate_if_routine(layer, try_get_grad_accumulator(layer.weight).get(),
                               layer.bias ? try_get_grad_accumulator(*layer.bias).get() : nullptr);
}

// The stream on which autograd runs the parameter's accumulator.
std::optional<c10::Stream> accumulator_stream(const Tensor& parameter) {
  const auto accumulator = torch::autograd::impl::try_get_grad_accumulator(parameter);
  return accumulator ? accumulator->stream() : std::nullopt;
}

}  // namespace

void bind_linear(py::module_& module) {
  module.def("linear_if_usual", torch::wrap_pybind_function(linear_if_usual));
  module.def("add_linear_gradients_if_routine",
             torch::wrap_pybind_function(add_linear_gradients_if_routine));
  module.def("accumulator_stream", torch::wrap_pybind_function(accumulator_stream));
}

}  // namespace fused_wgrad
