// The FP8 kernels' bindings. Their callers make the arguments, and no operand is empty.
#include "../core/fp8.h"

#include "wgrad.h"

namespace fused_wgrad {
namespace {

Fp8Format format_of(const Tensor& tensor) {
  return tensor.scalar_type() == at::kFloat8_e4m3fn ? Fp8Format::kE4M3 : Fp8Format::kE4M3Fnuz;
}

uint8_t* bytes_of(const Tensor& tensor) {
  return tensor.numel() > 0 ? static_cast<uint8_t*>(tensor.data_ptr()) : nullptr;
}

Fp8Matrix fp8_matrix(const Tensor& data, const Tensor& scale) {
  return {bytes_of(data), format_of(data), data.size(0), data.size(1), scale.data_ptr<float>()};
}

}  // namespace

void quantize_into(const Tensor& source, const MaybeTensor& largest, const Tensor& copy,
                   const Tensor& transposed, const Tensor& scale) {
  const Call call(source.device());
  const Span known = largest ? Span{largest->data_ptr(), 1, dtype_of(*largest).value()} : Span{};
  quantize({matrix_of(source), known, format_of(copy), bytes_of(copy), bytes_of(transposed),
            scale.data_ptr<float>()},
           call.context);
}

bool multiply_fp8(const Tensor& left, const Tensor& left_scale, const Tensor& right,
                  const Tensor& right_scale, const Tensor& output, const MaybeTensor& bias,
                  bool overwrite, bool fast_accumulation) {
  const Call call(output.device());
  const bool done =
      multiply({fp8_matrix(left, left_scale), fp8_matrix(right, right_scale), matrix_of(output),
                bias ? bias->data_ptr() : nullptr, overwrite, fast_accumulation},
               call.context);
  if (done) mark_written(output);
  return done;
}

Queue current_queue(const Tensor& tensor) {
  const Call call(tensor.device());
  GPU(StreamCaptureStatus) status;
  unsigned long long capture = 0;
  GPU_CHECK(GPU(StreamGetCaptureInfo)(call.context.stream, &status, &capture));
  return {reinterpret_cast<uintptr_t>(call.context.stream),
          status == GPU(StreamCaptureStatusNone) ? 0 : capture + 1};
}

void bind_fp8(py::module_& module) {
  module.def("quantize", torch::wrap_pybind_function(quantize_into));
  module.def("multiply_fp8", torch::wrap_pybind_function(multiply_fp8));
}

}  // namespace fused_wgrad
