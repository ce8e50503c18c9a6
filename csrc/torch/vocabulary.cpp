// The bindings of the kernels for embeddings and the loss, and the embedding's autograd Function.
// The Python layer makes their arguments, and none is empty.
#include "../core/cross_entropy.h"
#include "../core/rows.h"
#include "routine.h"

namespace fused_wgrad {
namespace {

// As _kernels/_cross_entropy.py's Formula: ignore_index, label_smoothing, scale and cap.
using Formula = std::tuple<int64_t, float, float, float>;

CrossEntropyProblem loss_problem(const Tensor& logits, const Tensor& targets,
                                 const Tensor& normalizers, const Formula& formula) {
  const Matrix matrix = matrix_of(logits);
  TORCH_CHECK(matrix.has_aligned_rows() && targets.is_contiguous() && normalizers.is_contiguous(),
              "the loss needs aligned logits, and contiguous targets and normalizers");
  const auto [ignore_index, label_smoothing, scale, cap] = formula;
  return {matrix,
          targets.const_data_ptr<int64_t>(),
          normalizers.data_ptr<float>(),
          ignore_index,
          label_smoothing,
          scale,
          cap};
}

void bound_cross_entropy(const Tensor& logits, const Tensor& targets, const Tensor& normalizers,
                         const Tensor& losses, const Formula& formula) {
  const Call call(logits.device());
  cross_entropy(loss_problem(logits, targets, normalizers, formula), losses.data_ptr<float>(),
                call.context);
}

void bound_cross_entropy_backward(const Tensor& logits, const Tensor& targets,
                                  const Tensor& normalizers, const Tensor& grad_losses,
                                  const Formula& formula) {
  const Call call(logits.device());
  cross_entropy_backward(loss_problem(logits, targets, normalizers, formula),
                         grad_losses.const_data_ptr<float>(), grad_losses.stride(0), call.context);
}

std::tuple<Tensor, Tensor> sorted_with_order(const Tensor& places, const Context& context) {
  if (places.numel() > kFewPlaces)
    return places.sort(/*stable=*/std::optional<bool>(true), /*dim=*/0, /*descending=*/false);
  const Tensor sorted = places.new_empty(places.sizes()), order = places.new_empty(places.sizes());
  sort_places(places.const_data_ptr<int64_t>(), places.numel(), sorted.data_ptr<int64_t>(),
              order.data_ptr<int64_t>(), context);
  return {sorted, order};
}

void bound_add_rows(const Tensor& rows, const Tensor& table, const Tensor& places,
                    int64_t skipped_place) {
  const Call call(table.device());
  const Tensor resolved = with_rows(rows);
  const auto [sorted, order] = sorted_with_order(places.to(at::kLong).contiguous(), call.context);
  add_rows({matrix_of(resolved), matrix_of(table), sorted.const_data_ptr<int64_t>(),
            order.const_data_ptr<int64_t>(), skipped_place},
           call.context);
  mark_written(table);
}

void bound_zero_rows_past(const Tensor& matrix, const Tensor& ends) {
  const Call call(matrix.device());
  const int32_t* last = ends.const_data_ptr<int32_t>() + (ends.numel() - 1) * ends.stride(0);
  zero_rows_from(matrix_of(matrix), last, call.context);
}

// Returns false, with nothing written, for any but the routine case.
bool add_rows_if_routine(const Tensor& ids, const Tensor& grad_output, const Tensor& weight,
                         int64_t skipped_place, torch::autograd::Node& accumulator) {
  if (!is_plain_backward() || !only_adds(accumulator, weight) || !is_ordinary(grad_output)) {
    return false;
  }
  std::optional<Target> target;
  {
    const py::gil_scoped_acquire locked;
    target = routine_target(weight);
  }
  if (!target) return false;
  const Tensor& table = target->buffer;
  if (table.is_inference() || table.is_alias_of(grad_output) ||
      (table.scalar_type() != at::kFloat && table.scalar_type() != grad_output.scalar_type())) {
    return false;
  }
  if (target->is_new_grad) table.zero_();
  bound_add_rows(grad_output.reshape({-1, weight.size(1)}), table, ids.reshape({-1}),
                 skipped_place);
  if (target->is_new_grad) weight.mutable_grad() = table;
  return true;
}

}  // namespace

// The Function in Python takes the host several times as long as the kernels take the GPU.
struct FusedEmbedding : torch::autograd::Function<FusedEmbedding> {
  static constexpr size_t kWeightEdge = 1;

  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& ids,
                        const Tensor& weight, int64_t skipped_place) {
    // As the Function in Python does: a checkpoint may be recomputed by the other.
    context->save_for_backward({ids});
    context->saved_data["weight"] = weight;
    context->saved_data["skipped_place"] = skipped_place;
    context->set_materialize_grads(false);
    // Keeps the result from counting as a view, which could not be changed in place.
    const at::AutoDispatchBelowADInplaceOrView untracked;
    return at::embedding(weight, ids);
  }

  static torch::autograd::variable_list backward(
      torch::autograd::AutogradContext* context,
      const torch::autograd::variable_list& grad_outputs) {
    torch::autograd::variable_list gradients(3);
    const Tensor& grad_output = grad_outputs[0];
    if (!grad_output.defined()) return gradients;
    const Tensor ids = context->get_saved_variables()[0];
    const Tensor weight = context->saved_data["weight"].toTensor();
    const int64_t skipped_place = context->saved_data["skipped_place"].toInt();
    const torch::autograd::Node* node = node_of<FusedEmbedding>(context);
    if (node == nullptr || !add_rows_if_routine(ids, grad_output, weight, skipped_place,
                                                *node->next_edge(kWeightEdge).function)) {
      const py::gil_scoped_acquire locked;
      const py::object gradient =
          from_python("gradient_of_rows")(ids, grad_output, weight, skipped_place, node != nullptr);
      gradients[kWeightEdge] = gradient.cast<MaybeTensor>().value_or(Tensor());
    }
    // swap_tensors refuses a parameter that a spent graph still holds.
    if (node != nullptr && !torch::autograd::get_current_graph_task_keep_graph()) {
      context->saved_data.clear();
    }
    return gradients;
  }
};

static Tensor embedding(const Tensor& ids, const Tensor& weight, int64_t skipped_place) {
  const py::gil_scoped_release unlocked;
  return FusedEmbedding::apply(ids, weight, skipped_place);
}

void bind_vocabulary(py::module_& module) {
  module.def("embedding", torch::wrap_pybind_function(embedding));
  module.def("cross_entropy", torch::wrap_pybind_function(bound_cross_entropy));
  module.def("cross_entropy_backward", torch::wrap_pybind_function(bound_cross_entropy_backward));
  module.def("add_rows", torch::wrap_pybind_function(bound_add_rows));
  module.def("zero_rows_past", torch::wrap_pybind_function(bound_zero_rows_past));
}

}  // namespace fused_wgrad
