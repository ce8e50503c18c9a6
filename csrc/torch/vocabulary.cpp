// The bindings of the kernels for embeddings and the loss.
// The Python layer makes their arguments, and none is empty.
#include "../core/cross_entropy.h"
#include "../core/rows.h"
#include "wgrad.h"

namespace fused_wgrad {
namespace {

// As _kernels/_cross_entropy.py's Formula: ignore_index, label_smoothing, scale and cap.
using Formula = std::tuple<int64_t, float, float, float>;

Tensor with_dense_rows(const Tensor& logits) {
  return logits.stride(1) == 1 && !logits.is_neg() ? logits : logits.resolve_neg().contiguous();
}

CrossEntropyProblem loss_problem(const Tensor& logits, const Tensor& targets,
                                 const Tensor& normalizers, const Formula& formula) {
  TORCH_CHECK(targets.is_contiguous() && normalizers.is_contiguous(),
              "the loss needs contiguous targets and normalizers");
  const auto [ignore_index, label_smoothing, scale, cap] = formula;
  return {matrix_of(logits),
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
  const Tensor rows = with_dense_rows(logits);
  cross_entropy(loss_problem(rows, targets, normalizers, formula), losses.data_ptr<float>(),
                call.context);
}

std::tuple<Tensor, Tensor> bound_mean_loss(const Tensor& losses, const Tensor& targets,
                                           int64_t ignore_index) {
  const Call call(losses.device());
  const Tensor mean = losses.new_empty({}), count = losses.new_empty({});
  mean_loss({losses.const_data_ptr<float>(), targets.const_data_ptr<int64_t>(), losses.numel(),
             ignore_index, mean.data_ptr<float>(), count.data_ptr<float>()},
            call.context);
  return {mean, count};
}

// `grad_losses` has an element for each token, or no dimension.
void bound_cross_entropy_backward(const Tensor& logits, const Tensor& targets,
                                  const Tensor& normalizers, const Tensor& grad_losses,
                                  const Formula& formula, const Tensor& out,
                                  const MaybeTensor& count) {
  const Call call(logits.device());
  const Tensor rows = with_dense_rows(logits), factors = grad_losses.resolve_neg();
  const LossGradients gradients{factors.const_data_ptr<float>(),
                                factors.dim() == 0 ? 0 : factors.stride(0), pointer<float>(count),
                                matrix_of(out)};
  cross_entropy_backward(loss_problem(rows, targets, normalizers, formula), gradients,
                         call.context);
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

}  // namespace

void zero_rows_past(const Tensor& matrix, const Tensor& ends) {
  const Call call(matrix.device());
  const int32_t* last = ends.const_data_ptr<int32_t>() + (ends.numel() - 1) * ends.stride(0);
  zero_rows_from(matrix_of(matrix), last, call.context);
}

bool add_rows_for_autograd(const Tensor& rows, const Tensor& ids, const Tensor& table,
                           bool overwrite, int64_t skipped_id) {
  if (!backend_is_default() || ids.numel() == 0 || !is_dense_on_gpu(rows) ||
      !is_dense_on_gpu(table) || table.is_alias_of(rows)) {
    return false;
  }
  if (overwrite) table.zero_();
  bound_add_rows(rows.reshape({-1, table.size(1)}), table, ids.reshape({-1}), skipped_id);
  return true;
}

void bind_vocabulary(py::module_& module) {
  module.def("cross_entropy", torch::wrap_pybind_function(bound_cross_entropy));
  module.def("mean_loss", torch::wrap_pybind_function(bound_mean_loss));
  module.def("cross_entropy_backward", torch::wrap_pybind_function(bound_cross_entropy_backward));
  module.def("add_rows", torch::wrap_pybind_function(bound_add_rows));
  module.def("zero_rows_past", torch::wrap_pybind_function(zero_rows_past));
}

}  // namespace fused_wgrad
