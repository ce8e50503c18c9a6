// The autograd extension's entry point. It is one translation unit, since nearly all of its
// compile time goes into torch's headers.
#include <torch/library.h>

#include "embedding.h"
#include "linear.h"

namespace fused_wgrad {

// Python has defined the operator by the time it loads this.
TORCH_LIBRARY_IMPL(fused_wgrad, CompositeExplicitAutograd, library) {
  library.impl("linear_backward", TORCH_FN(linear_backward));
}

PYBIND11_MODULE(_autograd, module) {
  module.def("use_kernels", [](const py::capsule& kernels) {
    gpu_kernels = kernels.get_pointer<const Kernels>();
  });
  module.def("try_linear", torch::wrap_pybind_function(try_linear));
  module.def("try_embedding", torch::wrap_pybind_function(try_embedding));

  py::class_<Slot>(module, "Slot", py::module_local())
      .def(py::init([](const MaybeTensor& parameter, const Tensor& operand) {
        return std::make_unique<Slot>(parameter.value_or(Tensor()), operand);
      }))
      .def_readonly("wanted", &Slot::wanted)
      .def_readonly("obstacle", &Slot::obstacle)
      .def_readonly("buffer", &Slot::buffer)
      .def_readonly("overwrite", &Slot::overwrite)
      .def("commit", &Slot::commit)
      .def("close", &Slot::close);

  py::class_<GraphInput>(module, "GraphInput", py::module_local())
      .def(py::init<const MaybeTensor&>())
      .def_readonly("parameter", &GraphInput::parameter)
      .def("hand_over", &GraphInput::hand_over);
}

}  // namespace fused_wgrad
