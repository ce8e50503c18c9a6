// The embedding's autograd Function. Python's takes the host several times as long as the kernels
// take the GPU.
#pragma once

#include "eager.h"
#include "slot.h"

namespace fused_wgrad {

struct FusedEmbedding : torch::autograd::Function<FusedEmbedding> {
  static Tensor forward(AutogradContext* context, const Tensor& ids, const Tensor& weight,
                        int64_t skipped_id) {
    // As the Function in Python does: a checkpoint may be recomputed by the other.
    context->save_for_backward({ids});
    context->saved_data["weight"] = weight;
    context->saved_data["skipped_id"] = skipped_id;
    context->set_materialize_grads(false);
    // Keeps the result from counting as a view, which could not be changed in place.
    const at::AutoDispatchBelowADInplaceOrView untracked;
    return at::embedding(weight, ids);
  }

  static variable_list backward(AutogradContext* context, const variable_list& grad_outputs) {
    if (!grad_outputs[0].defined()) return variable_list(3);
    const Tensor ids = context->get_saved_variables()[0];  // first: it raises for a spent graph
    Tensor gradient = accumulate(context->saved_data["weight"].toTensor(), ids, grad_outputs[0],
                                 context->saved_data["skipped_id"].toInt());
    release_parameters(context);
    return {Tensor(), std::move(gradient), Tensor()};
  }

 private:
  static Tensor accumulate(const Tensor& weight, const Tensor& ids, const Tensor& grad_output,
                           int64_t skipped_id) {
    const Kernels* kernels = gpu_kernels;
    if (kernels != nullptr && weight.is_cuda()) {
      Slot slot(weight, grad_output);
      if (slot.is_direct() &&
          kernels->add_rows(grad_output, ids, slot.buffer, slot.overwrite, skipped_id)) {
        return slot.commit();
      }
    }
    const py::gil_scoped_acquire locked;
    const py::tuple gradients =
        callback("embedding_gradients")(weight, py::none(), ids, grad_output, skipped_id);
    return gradients[0].cast<MaybeTensor>().value_or(Tensor());
  }
};

// Takes any objects, and returns None for a call that is not plainly one to fuse.
inline MaybeTensor try_embedding(py::handle given_ids, py::handle given_weight,
                                 int64_t skipped_id) {
  const Tensor *ids = plain_tensor(given_ids), *weight = trained_matrix(given_weight);
  if (!ids || !weight || !is_eager_pass()) return std::nullopt;
  const py::gil_scoped_release unlocked;
  return FusedEmbedding::apply(*ids, *weight, skipped_id);
}

}  // namespace fused_wgrad
