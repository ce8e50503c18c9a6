// The autograd extension's entry point. It is one translation unit, since nearly all of its
// compile time goes into torch's headers.
#include <torch/csrc/autograd/python_cpp_function.h>
#include <torch/library.h>

#include "embedding.h"
#include "experts.h"
#include "fp8_linear.h"
#include "linear.h"

namespace fused_wgrad {

// Python has defined the operators by the time it loads this.
TORCH_LIBRARY_IMPL(fused_wgrad, CompositeExplicitAutograd, library) {
  library.impl("linear_backward", TORCH_FN(linear_backward));
  library.impl("fp8_linear_backward", TORCH_FN(fp8_linear_backward));
}

// Python's own bodies of these serve a machine that cannot build this extension.
static void implement_fp8(torch::Library& library) {
  library.impl("fp8_quantize", TORCH_FN(fp8_quantize));
  library.impl("fp8_output", TORCH_FN(fp8_output));
  library.impl("fp8_grad_input", TORCH_FN(fp8_grad_input));
}

TORCH_LIBRARY_IMPL(fused_wgrad, CPU, library) { implement_fp8(library); }
TORCH_LIBRARY_IMPL(fused_wgrad, CUDA, library) { implement_fp8(library); }

// Wraps the function through which Python calls `linear_backward`, and gives plain tensors to the
// kernel directly. The dispatcher's parsing takes the host half as long as the launch does.
static py::cpp_function with_shortcut(py::object through_dispatcher) {
  return [through_dispatcher](const py::args& given, const py::kwargs& keywords) -> py::object {
    HANDLE_TH_ERRORS
    if (given.size() != 7 || !keywords.empty() || !has_no_modes()) {
      return through_dispatcher(*given, **keywords);
    }
    const Tensor *weight = plain_tensor(given[0]), *bias = plain_tensor(given[1]),
                 *input = plain_tensor(given[2]), *grad_output = plain_tensor(given[3]);
    if (!weight || !(bias || given[1].is_none()) || !input || !grad_output) {
      return through_dispatcher(*given);
    }
    RECORD_FUNCTION("fused_wgrad::linear_backward", c10::ArrayRef<const c10::IValue>());
    linear_backward(*weight, bias ? MaybeTensor(*bias) : std::nullopt, *input, *grad_output,
                    given[4].cast<bool>(), std::nullopt, 0);
    return py::none();
    END_HANDLE_TH_ERRORS_PYBIND
  };
}

// The nodes from which a leaf gets its gradient, in the running backward pass.
static py::list uses_of(const Tensor& leaf) {
  py::list uses;
  const auto* nodes = torch::autograd::get_current_graph_task_nodes_in_graph();
  const auto accumulator = torch::autograd::impl::try_get_grad_accumulator(leaf);
  if (!nodes || !accumulator) return uses;
  for (Node* node : *nodes) {
    for (const auto& edge : node->next_edges()) {
      if (edge.function != accumulator) continue;
      PyObject* use = torch::autograd::functionToPyObject(node->getptr());
      uses.append(py::reinterpret_steal<py::object>(use));
    }
  }
  return uses;
}

PYBIND11_MODULE(_autograd, module) {
  module.def("use_kernels", [](const py::capsule& kernels) {
    gpu_kernels = kernels.get_pointer<const Kernels>();
  });
  module.def("try_linear", torch::wrap_pybind_function(try_linear));
  module.def("try_fp8_linear", torch::wrap_pybind_function(try_fp8_linear));
  module.def("try_embedding", torch::wrap_pybind_function(try_embedding));
  module.def("try_grouped_linear", torch::wrap_pybind_function(try_grouped_linear));
  module.def("with_shortcut", with_shortcut);
  module.def("uses_of", uses_of);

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
