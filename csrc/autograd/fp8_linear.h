// The FP8 layer's autograd Function, and its operator for a compiled backward. With ten launches
// for each layer, Python would take longer than the GEMMs of Llama 8B's attention do.
#pragma once

#include "fp8_sharing.h"

namespace fused_wgrad {

// One backward call. A parameter is undefined unless it requires a gradient.
struct Fp8Gradients {
  Tensor weight, bias;
  Fp8Operand input, grad_output;  // the transposed copies
  MaybeTensor sums;               // of the output's gradient, for the bias
  Tensor like;                    // in that gradient's dtype
  bool transposed;                // the weight is (in, out)

  // Returns what backward is to return for the weight and the bias.
  std::pair<Tensor, Tensor> accumulate() const {
    {
      Slot to_weight(weight, like), to_bias(bias, like);
      if (to_weight.is_direct() && is_packed(to_weight.buffer) &&
          (to_bias.is_direct() || !to_bias.wanted)) {
        const at::AutoDispatchBelowAutograd no_graph;
        multiply_fp8(transposed ? input : grad_output, transposed ? grad_output : input,
                     to_weight.buffer, std::nullopt, to_weight.overwrite, false);
        if (to_bias.wanted) {
          to_bias.overwrite ? to_bias.buffer.copy_(*sums) : to_bias.buffer.add_(*sums);
        }
        return {to_weight.commit(), to_bias.commit()};
      }
    }
    const py::gil_scoped_acquire locked;
    const auto [for_weight, for_bias] =
        callback("fp8_gradients")(weight, bias, input.data, input.scale, grad_output.data,
                                  grad_output.scale, sums, like, transposed)
            .cast<std::pair<MaybeTensor, MaybeTensor>>();
    return {for_weight.value_or(Tensor()), for_bias.value_or(Tensor())};
  }
};

// Its forward only saves, and `try_fp8_linear` then fills in the output and the weight's scale.
// Checkpointing stops recomputing at the last tensor saved, which spares a block's last GEMM.
struct Fp8Linear : torch::autograd::Function<Fp8Linear> {
  enum Edge { kInput, kWeight, kBias };

  struct Prepared {
    Fp8Operand input;  // the transposed copy, if the weight is trained
    Tensor weight_scale, output;
    bool transposed;
  };

  static Tensor forward(AutogradContext* context, const Tensor& input, const Tensor& weight,
                        const MaybeTensor& bias, const Prepared& prepared) {
    // The same three as the Function in Python saves: a checkpoint may be recomputed by the other.
    context->save_for_backward(
        {prepared.input.data, prepared.input.scale, input.requires_grad() ? weight : Tensor()});
    auto& data = context->saved_data;
    data["weight"] = weight.requires_grad() ? MaybeTensor(weight) : std::nullopt;
    data["bias"] = bias && bias->requires_grad() ? bias : std::nullopt;
    data["weight_scale"] = prepared.weight_scale;
    data["transposed"] = prepared.transposed;
    data["shape"] = input.sizes();
    data["dtype"] = input.scalar_type();
    context->set_materialize_grads(false);
    return prepared.output;
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_outputs) {
    variable_list gradients(4);
    const Tensor& grad_output = grad_outputs[0];
    if (!grad_output.defined()) return gradients;
    {
      const py::gil_scoped_acquire locked;
      SharedInput::forget();
    }
    variable_list saved = context->get_saved_variables();
    auto& data = context->saved_data;
    // A zero-bubble schedule asks for the input's gradient in one pass, the weight's in another.
    if (!context->needs_input_grad(kInput)) saved[2].reset();
    const Tensor weight = context->needs_input_grad(kWeight) ? data["weight"].toTensor() : Tensor(),
                 bias = data["bias"].toOptional<Tensor>().value_or(Tensor()),
                 weight_scale = data["weight_scale"].toTensor();
    const bool transposed = data["transposed"].toBool();
    const std::vector<int64_t> shape = data["shape"].toIntVector();
    const at::ScalarType dtype = data["dtype"].toScalarType();

    if (at::GradMode::is_enabled() || !has_no_modes() || !is_plain(grad_output) ||
        grad_output._is_zerotensor()) {
      const py::gil_scoped_acquire locked;
      const auto found = callback("fp8_backward")(grad_output, saved, weight_scale, weight, bias,
                                                  transposed, shape, dtype)
                             .cast<std::array<MaybeTensor, 3>>();
      for (const Edge edge : {kInput, kWeight, kBias}) {
        gradients[edge] = found[edge].value_or(Tensor());
      }
    } else {
      const Tensor rows = as_rows(grad_output);
      auto [copy, columns, scale] =
          fp8_quantize(rows, std::nullopt, saved[2].defined(), weight.defined());
      if (saved[2].defined()) {
        gradients[kInput] = at::_unsafe_view(
            fp8_grad_input(copy, scale, saved[2], weight_scale, transposed, dtype), shape);
      }
      copy.reset();
      if (weight.defined() || bias.defined()) {
        const MaybeTensor sums =
            bias.defined() ? MaybeTensor(rows.sum(0, false, at::kFloat)) : std::nullopt;
        std::tie(gradients[kWeight], gradients[kBias]) =
            Fp8Gradients{weight, bias,      {saved[0], saved[1]}, {columns, scale}, sums,
                         rows,   transposed}
                .accumulate();
      }
    }
    release_parameters(context);
    return gradients;
  }
};

// The dtype in which a matrix product would take it, if the kernels take that.
inline std::optional<at::ScalarType> compute_dtype(const Tensor& tensor) {
  const at::ScalarType own = tensor.scalar_type();
  if (own != at::kFloat && own != at::kHalf && own != at::kBFloat16) return std::nullopt;
  const c10::DeviceType device = tensor.device().type();
  return at::autocast::is_autocast_enabled(device) ? at::autocast::get_autocast_dtype(device) : own;
}

// Takes any objects, and returns None for a call that is not plainly one to run in FP8.
// `shape_obstacle` is Python's rule on the weight's two sizes.
inline MaybeTensor try_fp8_linear(py::handle given_input, py::handle given_weight,
                                  py::handle given_bias, bool transposed,
                                  const py::function& shape_obstacle) {
  const Tensor *input = plain_tensor(given_input), *weight = plain_tensor(given_weight),
               *offset = plain_tensor(given_bias);
  if (!input || !weight || !(offset || given_bias.is_none()) || !has_no_modes() ||
      torch::autograd::ForwardADLevel::try_get_by_idx(0)) {
    return std::nullopt;
  }
  const std::optional<at::ScalarType> dtype = compute_dtype(*weight);
  const auto matches = [&](const Tensor& other) {
    return other.device() == weight->device() && compute_dtype(other) == dtype;
  };
  if (!dtype || weight->dim() != 2 || input->dim() == 0 || input->numel() == 0 ||
      !matches(*input) || input->size(-1) != weight->size(!transposed) ||
      (offset && !(matches(*offset) && offset->sizes() == weight->sizes().slice(transposed, 1))) ||
      !shape_obstacle(weight->size(0), weight->size(1)).is_none()) {
    return std::nullopt;
  }
  const bool is_trained = at::GradMode::is_enabled() && weight->requires_grad();
  const auto [rows, columns, scale] = SharedInput::quantize(given_input, *weight, is_trained);

  const py::gil_scoped_release unlocked;
  const MaybeTensor bias = offset ? MaybeTensor(*offset) : std::nullopt;
  at::DimVector sizes(input->sizes());
  sizes.back() = weight->size(transposed);
  const Fp8Linear::Prepared prepared{
      {is_trained ? columns : Tensor(), scale},
      at::empty({0}, scale.options()),
      at::empty_strided(sizes, at::DimVector(sizes.size(), 0), scale.options().dtype(*dtype)),
      transposed};
  const Tensor output = Fp8Linear::apply(*input, *weight, bias, prepared);
  const at::NoGradGuard no_graph;
  const auto [product, weight_scale] = fp8_output(rows, scale, *weight, bias, transposed, *dtype);
  output.set_data(at::_unsafe_view(product, sizes));
  prepared.weight_scale.set_data(weight_scale);
  return output;
}

// _layers/_compiled.py says what the last two arguments are for.
inline void fp8_linear_backward(const MaybeTensor& saved_weight, const MaybeTensor& saved_bias,
                                const MaybeTensor& input, const Tensor& input_scale,
                                const Tensor& grad_output, const Tensor& scale,
                                const MaybeTensor& sums, const Tensor& like, bool transposed,
                                const MaybeTensor& /*tangent*/, int64_t /*call*/) {
  const at::NoGradGuard no_graph;
  const GraphInput weight(saved_weight), bias(saved_bias);
  const auto [for_weight, for_bias] = Fp8Gradients{weight.parameter,
                                                   bias.parameter,
                                                   {input.value_or(Tensor()), input_scale},
                                                   {grad_output, scale},
                                                   sums,
                                                   like,
                                                   transposed}
                                          .accumulate();
  weight.hand_over(for_weight);
  bias.hand_over(for_bias);
}

}  // namespace fused_wgrad
