// The weight-gradient GEMMs' bindings. The Python layer checks arguments.
#include "wgrad.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <string_view>
#include <vector>

#include "../core/bounds.h"

namespace fused_wgrad {
namespace {

// Ranks that compute the same gradient must choose the same kernel, which timing does not promise.
std::atomic<bool> tunes_only_on_request{false};
thread_local bool tuning_is_requested = false;

std::string_view chosen_backend() {
  const char* chosen = std::getenv("FUSED_WGRAD_BACKEND");
  return chosen && *chosen ? chosen : "auto";
}

WgradProblem with_tuning_rule(WgradProblem problem) {
  problem.deterministic |= tunes_only_on_request && !tuning_is_requested;
  return problem;
}

int bound_wgrad(const Tensor& input, const Tensor& grad_output, const Tensor& main_grad,
                const MaybeTensor& bias_grad, const MaybeTensor& sq_norm, bool overwrite,
                int backend, int sm_margin) {
  const Call call(main_grad.device());
  const Tensor input_rows = with_rows(input), grad_output_rows = with_rows(grad_output);
  const Outcome outcome = wgrad(
      with_tuning_rule(problem_of(input_rows, grad_output_rows, main_grad, overwrite, sm_margin)),
      {pointer<float>(bias_grad), pointer<float>(sq_norm)}, static_cast<Backend>(backend),
      call.context);
  if (outcome != Outcome::kUnsupported) mark_written(main_grad);
  if (outcome == Outcome::kWithExtras) {
    mark_written(bias_grad);
    mark_written(sq_norm);
  }
  return static_cast<int>(outcome);
}

bool share_memory(const Tensor& a, const Tensor& b) {
  const auto start = [](const Tensor& t) {
    return reinterpret_cast<uintptr_t>(t.const_data_ptr());
  };
  return start(a) < start(b) + b.nbytes() && start(b) < start(a) + a.nbytes();
}

// Runs a call that is plainly right, without the checks in Python: they take longer than the
// launch. For any other call it writes nothing, and those checks decide.
Outcome try_wgrad(const Tensor& input, const Tensor& grad_output, const Tensor& main_grad,
                  const MaybeTensor& bias_grad, const MaybeTensor& sq_norm, bool overwrite,
                  Backend backend, int sm_margin) {
  if (!backend_is_default()) return Outcome::kUnsupported;
  if (backend == Backend::kAuto && chosen_backend() == "portable") backend = Backend::kBlasLt;
  constexpr size_t kOutputs = 3;
  const std::array all{&main_grad, bias_grad ? &*bias_grad : nullptr, sq_norm ? &*sq_norm : nullptr,
                       &input, &grad_output};
  for (size_t i = 0; i < all.size(); ++i) {
    if (all[i] == nullptr) continue;
    if (!is_dense_on_gpu(*all[i]) || all[i]->device() != main_grad.device() ||
        (i < kOutputs && all[i]->is_inference())) {
      return Outcome::kUnsupported;
    }
    for (size_t output = 0; output < std::min(i, kOutputs); ++output) {
      if (all[output] && share_memory(*all[output], *all[i])) return Outcome::kUnsupported;
    }
  }

  const int64_t rank = input.dim();
  const bool fits = rank > 0 && grad_output.dim() == rank && input.numel() > 0 &&
                    grad_output.numel() > 0 &&
                    input.sizes().slice(0, rank - 1) == grad_output.sizes().slice(0, rank - 1) &&
                    main_grad.sizes() == at::IntArrayRef{grad_output.size(-1), input.size(-1)} &&
                    grad_output.dtype() == input.dtype() &&
                    (main_grad.dtype() == at::kFloat || main_grad.dtype() == input.dtype()) &&
                    (!bias_grad || (bias_grad->dtype() == at::kFloat &&
                                    bias_grad->sizes() == at::IntArrayRef{grad_output.size(-1)})) &&
                    (!sq_norm || (sq_norm->dtype() == at::kFloat && sq_norm->numel() == 1));
  if (!fits) return Outcome::kUnsupported;
  return static_cast<Outcome>(bound_wgrad(input, grad_output, main_grad, bias_grad, sq_norm,
                                          overwrite, static_cast<int>(backend), sm_margin));
}

// Takes any objects, since Python's checks have not seen them.
int bound_try_wgrad(py::handle input, py::handle grad_output, py::handle main_grad,
                    py::handle bias_grad, py::handle sq_norm, bool overwrite, int backend,
                    int sm_margin) {
  const Tensor *x = ordinary(input), *dy = ordinary(grad_output), *weight = ordinary(main_grad);
  const Tensor *bias = ordinary(bias_grad), *sum = ordinary(sq_norm);
  if (!x || !dy || !weight || !(bias || bias_grad.is_none()) || !(sum || sq_norm.is_none())) {
    return static_cast<int>(Outcome::kUnsupported);
  }
  const auto maybe = [](const Tensor* tensor) {
    return tensor ? MaybeTensor(*tensor) : std::nullopt;
  };
  return static_cast<int>(try_wgrad(*x, *dy, *weight, maybe(bias), maybe(sum), overwrite,
                                    static_cast<Backend>(backend), sm_margin));
}

// `main_grads` holds one stack of all the gradients, or each of them, with the same strides.
bool bound_grouped_wgrad(const Tensor& input, const Tensor& grad_output,
                         const std::vector<Tensor>& main_grads, const Tensor& ends,
                         const MaybeTensor& sq_norms, bool overwrite, int sm_margin) {
  const Tensor& first = main_grads.front();
  const Call call(first.device());
  const Tensor input_rows = with_rows(input), grad_output_rows = with_rows(grad_output);
  const bool stacked = first.dim() == 3;
  GroupedProblem problem{problem_of(input_rows, grad_output_rows,
                                    stacked ? first.select(0, 0) : first, overwrite, sm_margin),
                         {},
                         ends.data_ptr(),
                         ends.scalar_type() == at::kLong,
                         ends.is_cpu(),
                         pointer<float>(sq_norms)};
  const int64_t stride = first.stride(0) * first.element_size();
  for (int64_t group = 0; group < ends.numel(); ++group) {
    problem.main_grads.push_back(stacked ? static_cast<char*>(first.data_ptr()) + group * stride
                                         : main_grads[group].data_ptr());
  }
  if (!grouped_wgrad(problem, call.context)) return false;
  for (const Tensor& main_grad : main_grads) mark_written(main_grad);
  mark_written(sq_norms);
  return true;
}

Tensor bound_upload(const std::vector<int64_t>& values, c10::Device device) {
  const int64_t count = values.size();
  Tensor uploaded = at::empty({count}, at::dtype(at::kLong).device(device));
  upload(values.data(), count, uploaded.data_ptr<int64_t>(), Call(device).context.stream);
  return uploaded;
}

}  // namespace

bool is_dense_on_gpu(const Tensor& tensor) {
  return !at::isTensorSubclassLike(tensor) && fills_gpu_memory(tensor);
}

bool backend_is_default() { return chosen_backend() == "auto" || chosen_backend() == "portable"; }

Launched wgrad_for_autograd(const Tensor& input, const Tensor& grad_output, const Tensor& gradient,
                            const MaybeTensor& bias_grad, bool overwrite) {
  const Outcome outcome = try_wgrad(input, grad_output, gradient, bias_grad, std::nullopt,
                                    overwrite, Backend::kAuto, 0);
  if (outcome == Outcome::kUnsupported) return Launched::kNothing;
  return outcome == Outcome::kWithExtras ? Launched::kProductAndBias : Launched::kProduct;
}

bool grouped_wgrad_for_autograd(const Tensor& input, const Tensor& grad_output,
                                const Tensor& gradients, const Tensor& ends, bool overwrite) {
  return chosen_backend() == "auto" && is_dense_on_gpu(gradients) && gradients.is_contiguous() &&
         ends.is_contiguous() &&
         bound_grouped_wgrad(input, grad_output, {gradients}, ends, std::nullopt, overwrite, 0);
}

void bind_wgrad(py::module_& module) {
  module.def("wgrad", torch::wrap_pybind_function(bound_wgrad));
  module.def("try_wgrad", torch::wrap_pybind_function(bound_try_wgrad));
  module.def("grouped_wgrad", torch::wrap_pybind_function(bound_grouped_wgrad));
  module.def("upload", torch::wrap_pybind_function(bound_upload));
  module.def("tune_only_on_request", [] { tunes_only_on_request = true; });
  module.def("request_tuning", [](bool requested) { tuning_is_requested = requested; });
}

}  // namespace fused_wgrad
