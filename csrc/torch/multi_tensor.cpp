// The bindings of the kernels over lists of tensors. The Python layer checks arguments.
#include "../core/multi_tensor.h"

#include <ATen/ops/empty.h>
#include <c10/util/accumulate.h>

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

// Whether the two hold the same element at each place in memory.
bool laid_out_alike(const Tensor& a, const Tensor& b) {
  if (a.sizes() != b.sizes()) return false;
  for (int64_t dim = 0; dim < a.dim(); ++dim) {
    if (a.size(dim) > 1 && a.stride(dim) != b.stride(dim)) return a.numel() == 0;
  }
  return true;
}

// Adds `object` to `spans`, if it is a plain tensor of `type` that lies as `like` does.
bool add_alike(std::vector<Span>& spans, py::handle object, const Tensor& like,
               at::ScalarType type) {
  if (!THPVariable_CheckExact(object.ptr())) return false;
  const Tensor& tensor = THPVariable_Unpack(object.ptr());
  const bool fits = tensor.scalar_type() == type && tensor.device() == like.device() &&
                    tensor.layout() == at::kStrided && !tensor.is_neg() &&
                    laid_out_alike(tensor, like);
  if (!fits) return false;
  spans.push_back({tensor.data_ptr(), tensor.numel(), dtype_of(tensor).value_or(DType::kBFloat16)});
  return true;
}

bool add_count(std::vector<Span>& spans, py::handle object, c10::Device device) {
  const Tensor* count = ordinary(object);
  if (count == nullptr || count->device() != device || count->numel() != 1) return false;
  return add_alike(spans, object, *count, at::kFloat);
}

// Adds the blocks of a weight with 8-bit moments, if `object` is scales for it.
bool add_blocks(std::vector<CodeBlocks>& blocks, py::handle object, py::handle first,
                const Tensor& weight) {
  if (!THPVariable_CheckExact(object.ptr()) || !weight.is_contiguous()) return false;
  const Tensor& scales = THPVariable_Unpack(object.ptr());
  const int64_t leading = scales.dim() - 1;
  if (leading < 0 || leading >= weight.dim()) return false;
  const int64_t row_length = c10::multiply_integers(weight.sizes().slice(leading));
  const bool fits = scales.scalar_type() == at::kLong && scales.device() == weight.device() &&
                    scales.layout() == at::kStrided && scales.is_contiguous() &&
                    scales.sizes().slice(0, leading) == weight.sizes().slice(0, leading) &&
                    scales.size(leading) == ceil_div(row_length, kCodeBlock);
  if (!fits) return false;
  blocks.push_back({static_cast<uint64_t*>(scales.data_ptr()), scales.numel(), row_length,
                    first.cast<int64_t>()});
  return true;
}

// A list for each field of a `Row` in _kernels/_adamw.py. The last two come with 8-bit moments.
using Batch = std::vector<py::list>;
enum Field { kWeights, kGradients, kAverages, kSquares, kRests, kSteps, kScales, kFirstBlocks };

// Nothing, unless the kernel can take every tensor as it lies. An entry may be any object.
std::optional<AdamWTensors> adamw_tensors(const Batch& batch, c10::Device device) {
  auto weights = spans_of(batch[kWeights], device), gradients = spans_of(batch[kGradients], device);
  if (!weights || !gradients) return std::nullopt;
  AdamWTensors tensors{std::move(*weights), std::move(*gradients), {}, {}, {}, {}, {}};
  const bool is_8_bit = batch.size() > kScales;
  for (size_t i = 0; i < tensors.weights.size(); ++i) {
    const Tensor& weight = THPVariable_Unpack(batch[kWeights][i].ptr());
    // An fp32 weight with a master beside it has been cast, and must take that up first.
    if (weight.scalar_type() == at::kFloat && batch[kRests][i].ptr() != batch[kWeights][i].ptr())
      return std::nullopt;
    const auto remainder = is_8_bit ? at::kChar : at::kShort;
    const auto rest = weight.scalar_type() == at::kBFloat16 ? remainder : at::kFloat;
    const bool fits = laid_out_alike(THPVariable_Unpack(batch[kGradients][i].ptr()), weight) &&
                      add_alike(tensors.averages, batch[kAverages][i], weight,
                                is_8_bit ? at::kChar : at::kFloat) &&
                      add_alike(tensors.average_squares, batch[kSquares][i], weight,
                                is_8_bit ? at::kByte : at::kFloat) &&
                      add_alike(tensors.rests, batch[kRests][i], weight, rest) &&
                      add_count(tensors.steps, batch[kSteps][i], device) &&
                      (!is_8_bit || add_blocks(tensors.blocks, batch[kScales][i],
                                               batch[kFirstBlocks][i], weight));
    if (!fits) return std::nullopt;
    tensors.weights[i].data = weight.data_ptr();  // to write: it may be a lazy copy
  }
  return tensors;
}

bool bound_adamw_takes(const Batch& batch, c10::Device device) {
  return adamw_tensors(batch, device).has_value();
}

// False, with nothing written, unless the kernel can take every tensor as it lies.
bool bound_adamw(const Batch& batch, c10::Device device, double lr, const MaybeTensor& lr_on_device,
                 double beta1, double beta2, float eps, double weight_decay,
                 const MaybeTensor& norm, float max_norm, const MaybeTensor& inv_scale) {
  const auto tensors = adamw_tensors(batch, device);
  if (!tensors) return false;
  for (size_t field = 0; field < batch.size(); ++field) {
    if (field != kGradients && field != kFirstBlocks) mark_all_written(batch[field]);
  }
  const GradientScaling scaling{pointer<float>(norm), max_norm, pointer<float>(inv_scale)};
  const Call call(device);
  adamw(*tensors, {lr, pointer<float>(lr_on_device), beta1, beta2, eps, weight_decay, scaling},
        call.context);
  return true;
}

// As above. It rounds masters into weights if `publishes`, and refreshes them otherwise.
bool bound_sync_masters(const py::list& masters, const py::list& weights, c10::Device device,
                        bool publishes) {
  auto weight_spans = spans_of(weights, device);
  if (!weight_spans) return false;
  MasterTensors tensors{{}, std::move(*weight_spans)};
  for (size_t i = 0; i < weights.size(); ++i) {
    const Tensor& weight = THPVariable_Unpack(weights[i].ptr());
    const bool fits = weight.scalar_type() != at::kFloat &&
                      add_alike(tensors.masters, masters[i], weight, at::kFloat);
    if (!fits) return false;
    if (publishes) tensors.weights[i].data = weight.data_ptr();
  }
  mark_all_written(publishes ? weights : masters);
  const Call call(device);
  (publishes ? publish_masters : refresh_masters)(tensors, call.context);
  return true;
}

}  // namespace

void bind_multi_tensor(py::module_& module) {
  module.def("norm", torch::wrap_pybind_function(bound_norm));
  module.def("segment_norm", torch::wrap_pybind_function(bound_segment_norm));
  module.def("clip", torch::wrap_pybind_function(bound_clip));
  module.def("scale", torch::wrap_pybind_function(bound_scale));
  module.def("adamw", torch::wrap_pybind_function(bound_adamw));
  module.def("adamw_takes", torch::wrap_pybind_function(bound_adamw_takes));
  module.def("sync_masters", torch::wrap_pybind_function(bound_sync_masters));
}

}  // namespace fused_wgrad
