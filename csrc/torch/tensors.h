// Torch's tensors, streams and allocator, as the core takes them. Only torch's device-neutral API
// is used, so the same code serves CUDA and ROCm.
#pragma once

#include <ATen/Context.h>
#include <ATen/DeviceAccelerator.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/DeviceGuard.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include <optional>

#include "../core/wgrad.h"

namespace fused_wgrad {

using at::Tensor;
using MaybeTensor = std::optional<Tensor>;

// While it lives, `device` is current and other Python threads may run.
class Call {
 public:
  explicit Call(c10::Device device) : guard_(device) {
    if (PyGILState_Check()) unlocked_.emplace();  // backward does not hold it
    context.device = device.index();
    context.stream =
        static_cast<gpu::Stream>(at::accelerator::getCurrentStream(device.index()).native_handle());
    context.allocate = [](size_t bytes) {
      // The allocator of at::empty. c10::GetAllocator would bypass a pluggable one.
      c10::Allocator* allocator = at::detail::getCUDAHooks().getCUDADeviceAllocator();
      auto owner = std::make_shared<c10::DataPtr>(allocator->allocate(bytes));
      return Scratch(owner, owner->get());
    };
  }

  Context context;

 private:
  std::optional<py::gil_scoped_release> unlocked_;
  c10::DeviceGuard guard_;
};

inline std::optional<DType> dtype_of(const Tensor& tensor) {
  if (tensor.scalar_type() == at::kFloat) return DType::kFloat32;
  if (tensor.scalar_type() == at::kHalf) return DType::kFloat16;
  if (tensor.scalar_type() == at::kBFloat16) return DType::kBFloat16;
  return std::nullopt;
}

inline bool fills_gpu_memory(const Tensor& tensor) {
  return tensor.is_cuda() && dtype_of(tensor) && tensor.layout() == at::kStrided &&
         !tensor.is_nested() && tensor.has_storage() && !tensor.is_neg() &&
         !tensor._is_zerotensor() && tensor.is_non_overlapping_and_dense();
}

// The tensor, if `object` is a plain one on a GPU whose elements fill a range of memory.
inline const Tensor* ordinary(py::handle object) {
  if (!THPVariable_CheckExact(object.ptr())) return nullptr;
  const Tensor& tensor = THPVariable_Unpack(object.ptr());
  return fills_gpu_memory(tensor) ? &tensor : nullptr;
}

template <typename T>
T* pointer(const MaybeTensor& tensor) {
  return tensor ? tensor->data_ptr<T>() : nullptr;
}

inline void mark_written(const MaybeTensor& tensor) {
  if (tensor && !tensor->is_inference()) tensor->unsafeGetTensorImpl()->bump_version();
}

// Copies only a tensor whose leading dimensions cannot be merged, or whose sign is lazy.
inline Tensor with_rows(const Tensor& tensor) {
  if (tensor.is_neg()) return with_rows(tensor.resolve_neg());
  if (tensor.dim() == 2 || tensor.is_contiguous()) return tensor;
  return tensor.reshape({-1, tensor.size(-1)});
}

inline Matrix matrix_of(const Tensor& tensor) {
  const int64_t columns = tensor.size(-1), rows = tensor.numel() / columns;
  const bool strided = tensor.dim() == 2;
  return {tensor.data_ptr(),
          dtype_of(tensor).value(),
          rows,
          columns,
          strided ? tensor.stride(0) : columns,
          strided ? tensor.stride(1) : 1};
}

inline WgradProblem problem_of(const Tensor& input, const Tensor& grad_output,
                               const Tensor& main_grad, bool overwrite, int sm_margin) {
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

}  // namespace fused_wgrad
