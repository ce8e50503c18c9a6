// The bindings of the kernels over lists of tensors. The Python layer checks arguments.
#include "../core/multi_tensor.h"

#include <ATen/ops/empty.h>

#include <vector>

#include "tensors.h"

namespace fused_wgrad {
namespace {

using Norms = std::pair<Tensor, MaybeTensor>;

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

void bind_multi_tensor(py::module_& module) {
  module.def("norm", torch::wrap_pybind_function(bound_norm));
  module.def("segment_norm", torch::wrap_pybind_function(bound_segment_norm));
  module.def("clip", torch::wrap_pybind_function(bound_clip));
  module.def("scale", torch::wrap_pybind_function(bound_scale));
}

}  // namespace fused_wgrad
