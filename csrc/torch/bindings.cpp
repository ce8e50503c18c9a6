// Torch's tensors, streams and allocator, handed to the core. The Python layer checks arguments.
// Only torch's device-neutral API is used, so the same file serves CUDA and ROCm.
#include "bindings.h"

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <optional>
#include <vector>

#include "../core/blaslt/blaslt.h"
#include "../core/multi_tensor.h"
#include "../core/tuning.h"

#ifdef FUSED_WGRAD_SM90
#include "../core/sm90/sm90.h"
#endif

namespace fused_wgrad {
namespace {

using Norms = std::pair<Tensor, MaybeTensor>;

// While it lives, `device` is current and other Python threads may run.
class Call {
 public:
  explicit Call(c10::Device device) : guard_(device) {
    if (PyGILState_Check()) unlocked_.emplace();  // backward does not hold it
    context.device = device.index();
    context.stream =
        static_cast<gpu::Stream>(at::accelerator::getCurrentStream(device.index()).native_handle());
    context.allocate = [type = device.type()](size_t bytes) {
      auto owner = std::make_shared<c10::DataPtr>(c10::GetAllocator(type)->allocate(bytes));
      return Scratch(owner, owner->get());
    };
  }

  Context context;

 private:
  std::optional<py::gil_scoped_release> unlocked_;
  c10::DeviceGuard guard_;
};

std::optional<DType> dtype_of(const Tensor& tensor) {
  if (tensor.scalar_type() == at::kFloat) return DType::kFloat32;
  if (tensor.scalar_type() == at::kHalf) return DType::kFloat16;
  if (tensor.scalar_type() == at::kBFloat16) return DType::kBFloat16;
  return std::nullopt;
}

bool fills_gpu_memory(const Tensor& tensor) {
  return tensor.is_cuda() && dtype_of(tensor) && tensor.layout() == at::kStrided &&
         !tensor.is_nested() && tensor.has_storage() && !tensor.is_neg() &&
         !tensor._is_zerotensor() && tensor.is_non_overlapping_and_dense();
}

// The tensor, if `object` is a plain one on a GPU whose elements fill a range of memory.
const Tensor* ordinary(py::handle object) {
  if (!THPVariable_CheckExact(object.ptr())) return nullptr;
  const Tensor& tensor = THPVariable_Unpack(object.ptr());
  return fills_gpu_memory(tensor) ? &tensor : nullptr;
}

template <typename T>
T* pointer(const MaybeTensor& tensor) {
  return tensor ? tensor->data_ptr<T>() : nullptr;
}

void mark_written(const MaybeTensor& tensor) {
  if (tensor && !tensor->is_inference()) tensor->unsafeGetTensorImpl()->bump_version();
}

// Copies only a tensor whose leading dimensions cannot be merged, or whose sign is lazy.
Tensor with_rows(const Tensor& tensor) {
  if (tensor.is_neg()) return with_rows(tensor.resolve_neg());
  if (tensor.dim() == 2 || tensor.is_contiguous()) return tensor;
  return tensor.reshape({-1, tensor.size(-1)});
}

Matrix matrix_of(const Tensor& tensor) {
  const int64_t columns = tensor.size(-1), rows = tensor.numel() / columns;
  const bool strided = tensor.dim() == 2;
  return {tensor.data_ptr(),
          dtype_of(tensor).value(),
          rows,
          columns,
          strided ? tensor.stride(0) : columns,
          strided ? tensor.stride(1) : 1};
}

WgradProblem problem_of(const Tensor& input, const Tensor& grad_output, const Tensor& main_grad,
                        bool overwrite, int sm_margin) {
  const at::Context& settings = at::globalContext();
  const bool tf32 = input.scalar_type() == at::kFloat &&
                    settings.float32Precision(at::Float32Backend::CUDA, at::Float32Op::MATMUL) ==
                        at::Float32Precision::TF32;
  return {matrix_of(input),
          matrix_of(grad_output),
          matrix_of(main_grad),
          overwrite,
          sm_margin,
          tf32,
          settings.deterministicAlgorithms()};
}

int bound_wgrad(const Tensor& input, const Tensor& grad_output, const Tensor& main_grad,
                const MaybeTensor& bias_grad, const MaybeTensor& sq_norm, bool overwrite,
                int backend, int sm_margin) {
  const Call call(main_grad.device());
  const Tensor input_rows = with_rows(input), grad_output_rows = with_rows(grad_output);
  const Outcome outcome =
      wgrad(problem_of(input_rows, grad_output_rows, main_grad, overwrite, sm_margin),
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

// Takes any objects, since Python's checks have not seen them.
int bound_wgrad_if_usual(py::handle input, py::handle grad_output, py::handle main_grad,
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
  return static_cast<int>(wgrad_if_usual(*x, *dy, *weight, maybe(bias), maybe(sum), overwrite,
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

// The list as spans, if all of it is ordinary tensors on `device`. A loop in Python would take
// longer than the kernel does.
std::optional<std::vector<Span>> spans_of(const py::list& tensors, c10::Device device) {
  std::vector<Span> spans;
  spans.reserve(tensors.size());
  for (const py::handle item : tensors) {
    const Tensor* tensor = ordinary(item);
    if (tensor == nullptr || tensor->device() != device) return std::nullopt;
    spans.push_back(
        {const_cast<void*>(tensor->const_data_ptr()), tensor->numel(), *dtype_of(*tensor)});
  }
  return spans;
}

void mark_all_written(const py::list& tensors) {
  for (const py::handle item : tensors) mark_written(THPVariable_Unpack(item.ptr()));
}

Flag flag_of(const MaybeTensor& found_inf) {
  mark_written(found_inf);
  return found_inf ? Flag{found_inf->data_ptr(), found_inf->scalar_type() == at::kFloat} : Flag{};
}

Norms empty_norms(c10::Device device, std::optional<int64_t> count) {
  const auto options = at::TensorOptions(at::kFloat).device(device);
  return {at::empty({}, options), count ? MaybeTensor(at::empty({*count}, options)) : std::nullopt};
}

NormRequest request_for(const Norms& norms, int kind, float inv_scale,
                        const MaybeTensor& inv_scale_tensor, const MaybeTensor& found_inf) {
  return {static_cast<NormKind>(kind),
          {inv_scale, pointer<float>(inv_scale_tensor)},
          norms.first.data_ptr<float>(),
          pointer<float>(norms.second),
          flag_of(found_inf)};
}

std::optional<Norms> bound_norm(const py::list& tensors, c10::Device device, int kind,
                                bool per_tensor, float inv_scale,
                                const MaybeTensor& inv_scale_tensor, const MaybeTensor& found_inf) {
  const auto spans = spans_of(tensors, device);
  if (!spans) return std::nullopt;
  const Call call(device);
  Norms norms =
      empty_norms(device, per_tensor ? std::optional<int64_t>(spans->size()) : std::nullopt);
  list_norm(*spans, request_for(norms, kind, inv_scale, inv_scale_tensor, found_inf), call.context);
  return norms;
}

Norms bound_segment_norm(const Tensor& flat, const Tensor& offsets, int kind, float inv_scale,
                         const MaybeTensor& inv_scale_tensor, const MaybeTensor& found_inf) {
  const Call call(flat.device());
  const int64_t segments = offsets.numel() - 1;
  Norms norms = empty_norms(flat.device(), segments);
  segment_norm({flat.data_ptr(), flat.numel(), dtype_of(flat).value()},
               {offsets.data_ptr<int64_t>(), segments, offsets.is_cpu()},
               request_for(norms, kind, inv_scale, inv_scale_tensor, found_inf), call.context);
  return norms;
}

bool bound_clip(const py::list& tensors, const Tensor& norm, float max_norm) {
  const auto spans = spans_of(tensors, norm.device());
  if (!spans) return false;
  mark_all_written(tensors);
  const Call call(norm.device());
  clip(*spans, norm.data_ptr<float>(), max_norm, call.context);
  return true;
}

bool bound_scale(const py::list& sources, const py::list& destinations, c10::Device device,
                 float factor, const MaybeTensor& found_inf) {
  const auto from = spans_of(sources, device), to = spans_of(destinations, device);
  if (!from || !to || from->size() != to->size()) return false;
  for (size_t i = 0; i < from->size(); ++i) {
    // The kernel pairs elements by their place in memory.
    const Tensor& source = THPVariable_Unpack(sources[i].ptr());
    const Tensor& destination = THPVariable_Unpack(destinations[i].ptr());
    const bool alike =
        source.sizes() == destination.sizes() && source.strides() == destination.strides();
    const bool flat = source.is_contiguous() && destination.is_contiguous();
    if (source.numel() != destination.numel() || !(alike || flat)) return false;
  }
  mark_all_written(destinations);
  const Call call(device);
  scale(*from, *to, factor, flag_of(found_inf), call.context);
  return true;
}

}  // namespace

bool is_ordinary(const Tensor& tensor) {
  return !at::isTensorSubclassLike(tensor) && fills_gpu_memory(tensor);
}

Outcome wgrad_if_usual(const Tensor& input, const Tensor& grad_output, const Tensor& main_grad,
                       const MaybeTensor& bias_grad, const MaybeTensor& sq_norm, bool overwrite,
                       Backend backend, int sm_margin) {
  if (std::getenv("FUSED_WGRAD_BACKEND") != nullptr) return Outcome::kUnsupported;
  constexpr size_t kOutputs = 3;
  const std::array all{&main_grad, bias_grad ? &*bias_grad : nullptr, sq_norm ? &*sq_norm : nullptr,
                       &input, &grad_output};
  for (size_t i = 0; i < all.size(); ++i) {
    if (all[i] == nullptr) continue;
    if (!is_ordinary(*all[i]) || all[i]->device() != main_grad.device() ||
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

PYBIND11_MODULE(_C, module) {
  // The wrapper turns torch's exceptions, such as running out of memory, into their Python types.
  module.def("wgrad", torch::wrap_pybind_function(bound_wgrad));
  module.def("wgrad_if_usual", torch::wrap_pybind_function(bound_wgrad_if_usual));
  module.def("grouped_wgrad", torch::wrap_pybind_function(bound_grouped_wgrad));
  module.def("norm", torch::wrap_pybind_function(bound_norm));
  module.def("segment_norm", torch::wrap_pybind_function(bound_segment_norm));
  module.def("clip", torch::wrap_pybind_function(bound_clip));
  module.def("scale", torch::wrap_pybind_function(bound_scale));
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
