// The cuBLASLt or hipBLASLt back end: which algorithm runs a problem, decided once and kept.
// main_grad must be row-major, and each input row-major or column-major.
#pragma once

#include "../wgrad.h"

namespace fused_wgrad::blaslt {

constexpr size_t kMostPlans = 1024;

// Whether the library has an algorithm. Writes nothing, and does not wait for the GPU.
bool supports(const WgradProblem& problem, const Context& context);

// As supports(), but also times the candidates, if run() would.
bool tune(const WgradProblem& problem, const Context& context);

// Returns false, with nothing written, where supports() does or the library refuses.
[[nodiscard]] bool run(const WgradProblem& problem, const Context& context);

size_t plan_count();

}  // namespace fused_wgrad::blaslt
