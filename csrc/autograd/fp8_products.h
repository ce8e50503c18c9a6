// An FP8 layer's casts and products, as _kernels/_fp8.py has them. Where the GPU kernels are not at
// hand, or a matrix is empty, that file fills the tensors made here.
#pragma once

#include "linear.h"

namespace fused_wgrad {

constexpr int64_t kPadTo = 128;  // the core's kFp8Grain

// A copy, its transpose, and their scale. A layout that was not asked for has no rows.
using Quantized = std::tuple<Tensor, Tensor, Tensor>;

struct Fp8Operand {
  Tensor data, scale;
};

inline const Kernels* kernels_for(const Tensor& tensor) {
  const Kernels* kernels = gpu_kernels;
  const bool fits = kernels && tensor.is_cuda() && tensor.numel() > 0;
  return fits && kernels->are_enabled() ? kernels : nullptr;
}

inline bool is_packed(const Tensor& tensor) {
  return tensor.is_contiguous() && !tensor.is_neg() && !tensor._is_zerotensor() &&
         reinterpret_cast<uintptr_t>(tensor.const_data_ptr()) % 16 == 0;
}

inline Tensor packed(const Tensor& tensor) {
  return is_packed(tensor) ? tensor : at::empty(tensor.sizes(), tensor.options()).copy_(tensor);
}

inline void write_quantized(const Tensor& matrix, const MaybeTensor& largest,
                            const Quantized& results) {
  const auto& [copy, transposed, scale] = results;
  if (const Kernels* kernels = kernels_for(matrix)) {
    kernels->quantize(packed(matrix), largest, copy, transposed, scale);
  } else {
    const py::gil_scoped_acquire locked;
    callback("quantize_into")(matrix, largest, copy, transposed, scale);
  }
}

inline Quantized quantize_as(at::ScalarType format, const Tensor& matrix,
                             const MaybeTensor& largest, bool with_copy, bool with_transposed) {
  const auto layout = [&](bool wanted, int64_t rows, int64_t columns) {
    const int64_t padded = (columns + kPadTo - 1) / kPadTo * kPadTo;
    return at::empty({wanted ? rows : 0, padded}, matrix.options().dtype(format));
  };
  Quantized results{layout(with_copy, matrix.size(0), matrix.size(1)),
                    layout(with_transposed, matrix.size(1), matrix.size(0)),
                    at::empty({2}, matrix.options().dtype(at::kFloat))};
  write_quantized(matrix, largest, results);
  return results;
}

// Raises on a GPU that has none.
inline at::ScalarType fp8_format_on(c10::Device device) {
  const py::gil_scoped_acquire locked;
  return callback("fp8_dtype_on")(device).cast<at::ScalarType>();
}

// output (+)= left @ right^T + bias, for a packed output.
inline void multiply_fp8(const Fp8Operand& left, const Fp8Operand& right, const Tensor& output,
                         const MaybeTensor& bias, bool overwrite, bool fast_accumulation) {
  const Kernels* kernels = kernels_for(left.data);
  if (kernels &&
      kernels->multiply_fp8(packed(left.data), packed(left.scale), packed(right.data),
                            packed(right.scale), output, bias, overwrite, fast_accumulation)) {
    return;
  }
  const py::gil_scoped_acquire locked;  // Python also raises if the library has no algorithm
  callback("multiply_fp8")(py::make_tuple(left.data, left.scale, right.data, right.scale), output,
                           bias, overwrite, fast_accumulation);
}

// `rows` times the weight, which is quantized for this call alone. Also returns the weight's scale.
inline std::tuple<Tensor, Tensor> times_weight(const Fp8Operand& rows, const Tensor& weight,
                                               const MaybeTensor& largest, const MaybeTensor& bias,
                                               bool transposes, at::ScalarType dtype) {
  const auto [copy, transposed, scale] =
      quantize_as(rows.data.scalar_type(), weight, largest, !transposes, transposes);
  const Tensor output =
      at::empty({rows.data.size(0), weight.size(transposes)}, weight.options().dtype(dtype));
  const bool takes_bias = bias && dtype != at::kFloat;  // the library's has 16 bits
  multiply_fp8(rows, {transposes ? transposed : copy, scale}, output,
               takes_bias ? MaybeTensor(packed(bias->to(dtype))) : std::nullopt, true, true);
  if (bias && !takes_bias) output.add_(*bias);
  return {output, scale};
}

// These three are also operators, which _layers/_fp8.py defines.

inline Quantized fp8_quantize(const Tensor& matrix, const MaybeTensor& largest, bool copy,
                              bool transposed) {
  return quantize_as(fp8_format_on(matrix.device()), matrix, largest, copy, transposed);
}

inline std::tuple<Tensor, Tensor> fp8_output(const Tensor& input, const Tensor& scale,
                                             const Tensor& weight, const MaybeTensor& bias,
                                             bool transposed, at::ScalarType dtype) {
  {
    const py::gil_scoped_acquire locked;
    callback("tell_fp8_watchers")(weight);
  }
  return times_weight({input, scale}, weight, std::nullopt, bias, transposed, dtype);
}

inline Tensor fp8_grad_input(const Tensor& grad_output, const Tensor& scale, const Tensor& weight,
                             const Tensor& weight_scale, bool transposed, at::ScalarType dtype) {
  return std::get<0>(times_weight({grad_output, scale}, weight, weight_scale.select(0, 1),
                                  std::nullopt, !transposed, dtype));
}

}  // namespace fused_wgrad
