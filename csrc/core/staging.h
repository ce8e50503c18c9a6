// Runs a problem whose matrices the fast kernels cannot take as they lie (a vocabulary of 50257, a
// view at an odd offset, no unit stride) through aligned scratch, a panel of main_grad at a time.
#pragma once

#include <functional>

#include "wgrad.h"

namespace fused_wgrad {

// The most that each of the three scratch matrices holds, unless 8 columns of an input are more.
constexpr int64_t kMostStagingBytes = int64_t{256} << 20;

// `aligned` has room for whole vectors in each row. What it has beyond `source` becomes zero.
void copy_and_pad(const Matrix& source, const Matrix& aligned, gpu::Stream stream);

bool needs_staging(const WgradProblem& problem);

// Asks `supports` about every panel before it passes the first to `run`, so that a false result
// leaves main_grad as it was. Each element of a 16-bit main_grad is rounded only once.
[[nodiscard]] bool run_staged(const WgradProblem& problem,
                              const std::function<bool(const WgradProblem&)>& supports,
                              const std::function<bool(const WgradProblem&)>& run,
                              const Context& context);

}  // namespace fused_wgrad
