// The GPU extension's entry point. Each binding is wrapped, so that torch's exceptions, such as
// running out of memory, become their Python types.
#include "../core/blaslt/blaslt.h"
#include "../core/tuning.h"
#include "wgrad.h"

#ifdef FUSED_WGRAD_SM90
#include "../core/sm90/sm90.h"
#endif

namespace fused_wgrad {

void bind_wgrad(pybind11::module_& module);
void bind_multi_tensor(pybind11::module_& module);
void bind_vocabulary(pybind11::module_& module);
void bind_chunks(pybind11::module_& module);
void bind_fp8(pybind11::module_& module);

#ifdef FUSED_WGRAD_SM90
// The Hopper kernel in the tiling given, with no race. The caller has checked the arguments.
static void wgrad_in_tiling(const Tensor& input, const Tensor& grad_output, const Tensor& main_grad,
                            const MaybeTensor& bias_grad, const MaybeTensor& sq_norm,
                            bool overwrite, int sm_margin, std::array<int, 4> tiling) {
  const Call call(main_grad.device());
  const WgradProblem problem = problem_of(input, grad_output, main_grad, overwrite, sm_margin);
  TORCH_CHECK(sm90::supports(problem, call.context) &&
                  (sm90::has_extras(problem) || !(bias_grad || sq_norm)),
              "the Hopper kernel cannot run this call");
  sm90::run(problem, {pointer<float>(bias_grad), pointer<float>(sq_norm)},
            {tiling[0], tiling[1], tiling[2], tiling[3]}, call.context);
}
#endif

PYBIND11_MODULE(_C, module) {
  bind_wgrad(module);
  bind_multi_tensor(module);
  bind_vocabulary(module);
  bind_chunks(module);
  bind_fp8(module);

  static const Kernels kernels{
      backend_is_default, wgrad_for_autograd, add_rows_for_autograd, grouped_wgrad_for_autograd,
      zero_rows_past,     quantize_into,      multiply_fp8,          current_queue};
  module.attr("kernels") = py::capsule(&kernels);

  // To look inside. None of these changes what any other call does.
  module.attr("most_plans") = blaslt::kMostPlans;
  module.def("plan_count", blaslt::plan_count);
  module.def("tuning_count", tuning_count);
#ifdef FUSED_WGRAD_SM90
  module.def("wgrad_in_tiling", torch::wrap_pybind_function(wgrad_in_tiling));
#endif
}

}  // namespace fused_wgrad
