// Lets FP8 layers that are called in a row on one tensor, as q, k and v are, quantize it once.
// Only the latest input is remembered, until it is freed or a backward pass begins.
#pragma once

#include <unordered_set>

#include "fp8_products.h"

namespace fused_wgrad {

// Hold the GIL to call it.
class SharedInput {
 public:
  static Quantized quantize(py::handle object, const Tensor& weight, bool with_transposed) {
    const Tensor& input = THPVariable_Unpack(object.ptr());
    const std::optional<State> state = state_of(input, with_transposed);
    // A layer that comes again has begun a new pass, and a reused buffer may have been refilled
    // behind its version counter.
    if (latest_ && latest_->input().is(object) && latest_->state == state &&
        latest_->users.insert(weight.unsafeGetTensorImpl()).second) {
      return latest_->quantized;
    }
    forget();  // frees its memory first
    Quantized quantized;
    {
      const py::gil_scoped_release unlocked;
      const at::AutoDispatchBelowADInplaceOrView untracked;
      quantized = fp8_quantize(as_rows(input), std::nullopt, true, with_transposed);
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
  using State = std::tuple<int64_t, const void*, Queue, bool>;

  struct Latest {
    py::weakref input;
    State state;
    std::unordered_set<const void*> users;
    Quantized quantized;
  };

  static std::optional<State> state_of(const Tensor& input, bool with_transposed) {
    const Kernels* kernels = kernels_for(input);
    if (input.is_inference() || input._is_zerotensor() || !(kernels || input.is_cpu())) {
      return std::nullopt;
    }
    // Another stream has not waited for the copy, and another captured graph would not make it.
    const Queue queue = kernels ? kernels->current_queue(input) : Queue{};
    return State{input._version(), input.const_data_ptr(), queue, with_transposed};
  }

  // Freeing a tensor can let another thread run, so the old one is taken out first.
  static void replace(Latest* latest) { delete std::exchange(latest_, latest); }

  static inline Latest* latest_ = nullptr;  // not freed at exit, when Python is gone
};

}  // namespace fused_wgrad
