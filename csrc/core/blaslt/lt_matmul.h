// One weight-gradient GEMM as cuBLASLt or hipBLASLt sees it.
#pragma once

#include <mutex>
#include <vector>

#include "../wgrad.h"
#include "lt_objects.h"

namespace fused_wgrad {

bool is_same_kernel(const LtAlgorithm& a, const LtAlgorithm& b);

// main_grad is row-major, and each input row-major or column-major. Methods take any problem with
// the exact_key() of the one that this was made for, and a context that has an lt_handle().
class LtMatmul {
 public:
  LtMatmul(const WgradProblem& problem, const Context& context);

  // The heuristic's choices, its best first. There may be none.
  std::vector<LtAlgorithm> candidates(const WgradProblem& problem, int most,
                                      const Context& context) const;

  // Returns false, with nothing written, if the library turns down its own algorithm.
  [[nodiscard]] bool run(const WgradProblem& problem, const LtAlgorithm& algorithm,
                         const Context& context) const;

 private:
  mutable std::mutex mutex_;  // hipBLASLt writes to the operation's descriptor in every call
  Owned<LT(MatmulDesc_t)> operation_;
  Owned<LT(MatrixLayout_t)> input_, grad_output_, main_grad_;
};

}  // namespace fused_wgrad
