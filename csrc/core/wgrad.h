// The weight-gradient GEMM: main_grad (+)= grad_output^T @ input.
#pragma once

#include <vector>

#include "types.h"

namespace fused_wgrad {

// No size is zero. The inputs share a dtype, and main_grad has that one or fp32. It overlaps
// neither them nor itself. Strides and alignment are free.
struct WgradProblem {
  Matrix input;        // tokens x in_features
  Matrix grad_output;  // tokens x out_features
  Matrix main_grad;    // out_features x in_features
  bool overwrite = false;
  int sm_margin = 0;
  bool allow_tf32 = false;
  bool deterministic = false;  // choose kernels without timing them

  int64_t tokens() const { return input.rows; }
  int64_t in_features() const { return input.columns; }
  int64_t out_features() const { return grad_output.columns; }
  double flops() const { return 2.0 * tokens() * in_features() * out_features(); }
};

// What a kernel may compute on the way, where that is cheaper than a pass of its own.
struct WgradExtras {
  float* bias_grad = nullptr;  // out_features column sums; follows `overwrite`
  float* sq_norm = nullptr;    // of main_grad, after the update
};

enum class Backend { kAuto, kBlasLt, kSm90 };

enum class Outcome {
  kUnsupported,  // nothing was written
  kProductOnly,  // main_grad is updated, and the extras are left to the caller
  kWithExtras,
};

[[nodiscard]] Outcome wgrad(const WgradProblem& problem, const WgradExtras& extras, Backend backend,
                            const Context& context);

// One gradient for each group of consecutive tokens.
struct GroupedProblem {
  WgradProblem layer;             // all tokens, and the first group's main_grad
  std::vector<void*> main_grads;  // each laid out as the first
  const void* ends;               // each group's end row; clamped, not trusted
  bool ends_are_int64;            // int32 otherwise, which only the device may hold
  bool ends_on_host;
  float* sq_norms;  // optional: one for each group
};

// All groups in one GEMM launch. Returns false, with nothing written, where no kernel can do that.
[[nodiscard]] bool grouped_wgrad(const GroupedProblem& problem, const Context& context);

}  // namespace fused_wgrad
