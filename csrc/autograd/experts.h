// The autograd Function of a layer of experts that has no bias, and whose GEMMs read their offsets
// on the GPU. The one in Python takes the host longer than stock does.
#pragma once

#include "eager.h"
#include "slot.h"

namespace fused_wgrad {

struct FusedGroupedLinear : torch::autograd::Function<FusedGroupedLinear> {
  static Tensor forward(AutogradContext* context, const Tensor& input, const Tensor& weight,
                        const Tensor& offs, bool transposed) {
    // As the Function in Python does: a checkpoint may be recomputed by the other.
    context->save_for_backward({input, input.requires_grad() ? weight : Tensor(), offs});
    context->saved_data["weight"] = weight;
    context->saved_data["transposed"] = transposed;
    context->set_materialize_grads(false);
    return multiply(input, weight, offs, !transposed);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_outputs) {
    variable_list gradients(4);
    if (!grad_outputs[0].defined()) return gradients;
    variable_list saved = context->get_saved_variables();  // first: it raises for a spent graph
    if (!context->needs_input_grad(0)) saved[1].reset();
    std::tie(gradients[0], gradients[1]) =
        accumulate(saved, context->saved_data["weight"].toTensor(), grad_outputs[0],
                   context->saved_data["transposed"].toBool());
    release_parameters(context);
    return gradients;
  }

  // Contiguous from a 16-byte boundary, as the GEMMs need.
  static bool is_packed(const Tensor& tensor) {
    return is_plain(tensor) && tensor.is_contiguous() && !tensor.is_neg() &&
           !tensor._is_zerotensor() &&
           reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0;
  }

 private:
  static Tensor multiply(const Tensor& rows, const Tensor& weight, const Tensor& offs,
                         bool transposes) {
    const at::AutoDispatchBelowADInplaceOrView untracked;
    Tensor result = at::_grouped_mm(rows, transposes ? weight.transpose(1, 2) : weight, offs);
    gpu_kernels.load()->zero_rows_past(result, offs);  // which torch leaves unwritten
    return result;
  }

  // Returns the input's gradient, and what backward is to return for the weight.
  static std::pair<Tensor, Tensor> accumulate(const variable_list& saved, const Tensor& weight,
                                              const Tensor& grad_output, bool transposed) {
    const Tensor &input = saved[0], &operand = saved[1], &offs = saved[2];
    if (is_packed(grad_output) && is_packed(input) && (!operand.defined() || is_packed(operand))) {
      Slot slot(weight, grad_output);
      if (slot.is_direct() &&
          gpu_kernels.load()->grouped_wgrad(transposed ? grad_output : input,
                                            transposed ? input : grad_output, slot.buffer, offs,
                                            slot.overwrite)) {
        const Tensor for_weight = slot.commit();
        slot.close();
        return {operand.defined() ? multiply(grad_output, operand, offs, transposed) : Tensor(),
                for_weight};
      }
    }
    const py::gil_scoped_acquire locked;
    const py::tuple gradients = callback("grouped_backward")(
        py::make_tuple(input, operand, offs), py::make_tuple(weight, py::none(), transposed, false),
        grad_output);
    return {gradients[0].cast<MaybeTensor>().value_or(Tensor()),
            gradients[1].cast<MaybeTensor>().value_or(Tensor())};
  }
};

// For operands that torch's grouped GEMM takes, and clamped offsets. Otherwise as `try_linear`.
inline MaybeTensor try_grouped_linear(const Tensor& input, const Tensor& weight, const Tensor& offs,
                                      bool transposed) {
  const Kernels* kernels = gpu_kernels;
  if (!kernels || !kernels->are_enabled() || !is_eager_pass() || !weight.requires_grad() ||
      !weight.is_leaf() || !FusedGroupedLinear::is_packed(input) ||
      !FusedGroupedLinear::is_packed(weight) || !offs.is_contiguous()) {
    return std::nullopt;
  }
  const py::gil_scoped_release unlocked;
  return FusedGroupedLinear::apply(input, weight, offs, transposed);
}

}  // namespace fused_wgrad
