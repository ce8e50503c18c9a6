// The extension's entry point. Each binding is wrapped, so that torch's exceptions, such as running
// out of memory, become their Python types.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "../core/blaslt/blaslt.h"
#include "../core/tuning.h"

#ifdef FUSED_WGRAD_SM90
#include "../core/sm90/sm90.h"
#endif

namespace fused_wgrad {

void bind_wgrad(pybind11::module_& module);
void bind_multi_tensor(pybind11::module_& module);
void bind_linear(pybind11::module_& module);

PYBIND11_MODULE(_C, module) {
  bind_wgrad(module);
  bind_multi_tensor(module);
  bind_linear(module);

  // For tests and benchmarks.
  module.attr("most_plans") = blaslt::kMostPlans;
  module.def("plan_count", blaslt::plan_count);
  module.def("tuning_count", tuning_count);
  module.def("pretend_no_algorithm", blaslt::pretend_no_algorithm);
#ifdef FUSED_WGRAD_SM90
  module.def("force_tiling", [](std::optional<std::pair<int, int>> tiling) {
    sm90::force_tiling(tiling ? std::optional(sm90::Tiling{tiling->first, tiling->second})
                              : std::nullopt);
  });
#endif
}

}  // namespace fused_wgrad
