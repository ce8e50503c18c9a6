// Lets FP8 layers that are called in a row on one tensor, as q, k and v are, quantize it once.
// Only the latest input is remembered, until it is freed or a backward pass begins.
//
// A write through `.data`, or by a custom kernel, does not move the version counter. So only layers
// whose weights are trained share: stock saves their input, which nobody may then write. A leaf may
// be a buffer that is refilled all the same, so its layers share the copies' memory and no more.
#pragma once

#include <thread>
#include <unordered_set>

#include "fp8_products.h"

namespace fused_wgrad {

// Hold the GIL to call it.
class SharedInput {
 public:
  static Quantized quantize(py::handle object, const Tensor& weight, bool is_trained) {
    const Tensor& input = THPVariable_Unpack(object.ptr());
    const std::optional<State> state = is_trained ? state_of(input) : std::nullopt;
    // A layer that comes again has begun a new pass.
    if (latest_ && latest_->input().is(object) && latest_->state == state &&
        latest_->users.insert(weight.unsafeGetTensorImpl()).second) {
      const Quantized shared = latest_->quantized;
      if (input.is_leaf()) {
        const py::gil_scoped_release unlocked;
        const at::AutoDispatchBelowADInplaceOrView untracked;
        write_quantized(as_rows(input), std::nullopt, shared);
      }
      return shared;
    }
    forget();  // frees its memory first
    Quantized quantized;
    {
      const py::gil_scoped_release unlocked;
      const at::AutoDispatchBelowADInplaceOrView untracked;
      quantized = fp8_quantize(as_rows(input), std::nullopt, true, is_trained);
    }
    if (state) {
      static const py::handle on_free = py::cpp_function([](py::handle) { forget(); }).release();
      replace(new Latest{
          py::weakref(object, on_free), *state, {weight.unsafeGetTensorImpl()}, quantized});
    }
    return quantized;
  }

  static void forget() { replace(nullptr); }

 private:
  using State = std::tuple<int64_t, const void*, at::ScalarType, at::DimVector, at::DimVector,
                           Queue, std::thread::id>;

  struct Latest {
    py::weakref input;
    State state;
    std::unordered_set<const void*> users;
    Quantized quantized;
  };

  static std::optional<State> state_of(const Tensor& input) {
    const Kernels* kernels = kernels_for(input);
    if (input.is_inference() || input._is_zerotensor() || !(kernels || input.is_cpu())) {
      return std::nullopt;
    }
    // Another stream has not waited for the copy, and another captured graph would not make it.
    const Queue queue = kernels ? kernels->current_queue(input) : Queue{};
    return State(input._version(), input.const_data_ptr(), input.scalar_type(), input.sizes(),
                 input.strides(), queue, std::this_thread::get_id());
  }

  // Freeing a tensor can let another thread run, so the old one is taken out first.
  static void replace(Latest* latest) { delete std::exchange(latest_, latest); }

  static inline Latest* latest_ = nullptr;  // not freed at exit, when Python is gone
};

}  // namespace fused_wgrad
