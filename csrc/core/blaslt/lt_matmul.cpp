// The libraries are column-major, so they see every row-major matrix transposed, and compute
// main_grad^T = input^T @ grad_output: A is input, B is grad_output, and C and D are main_grad.
#include "lt_matmul.h"

#include <algorithm>
#include <cstring>

#include "lt_handle.h"

namespace fused_wgrad {
namespace {

// Into how many parts the kernel cuts the tokens, where the library tells.
int token_parts([[maybe_unused]] const LtAlgorithm& algorithm) {
  int32_t parts = 1;
#ifndef FUSED_WGRAD_ROCM
  size_t written = 0;
  GPU_CHECK(cublasLtMatmulAlgoConfigGetAttribute(&algorithm.algo, CUBLASLT_ALGO_CONFIG_SPLITK_NUM,
                                                 &parts, sizeof(parts), &written));
#endif
  return std::max(parts, 1);
}

Owned<LT(MatrixLayout_t)> describe(const Matrix& matrix) {
  const Matrix stored = matrix.is_row_major() ? matrix : matrix.transposed();
  return describe_rows(library_type(stored.dtype), stored.rows, stored.columns, stored.row_stride);
}

}  // namespace

bool is_same_kernel(const LtAlgorithm& a, const LtAlgorithm& b) {
#ifdef FUSED_WGRAD_ROCM
  constexpr size_t kBytes = sizeof(int32_t);  // the kernel's index; what follows has padding
#else
  constexpr size_t kBytes = sizeof(a.algo.data);
#endif
  return std::memcmp(a.algo.data, b.algo.data, kBytes) == 0;
}

LtMatmul::LtMatmul(const WgradProblem& problem, [[maybe_unused]] const Context& context)
    : input_(describe(problem.input)),
      grad_output_(describe(problem.grad_output)),
      main_grad_(describe(problem.main_grad)) {
  const bool tf32 = problem.allow_tf32 && problem.input.dtype == DType::kFloat32;
  LT(MatmulDesc_t) operation;
  GPU_CHECK(LT(MatmulDescCreate)(&operation,
                                 tf32 ? BLAS_CONST(COMPUTE_32F_FAST_TF32) : BLAS_CONST(COMPUTE_32F),
                                 GPU_TYPE(32F)));
  operation_ = {operation, LT(MatmulDescDestroy)};

  const BLAS(Operation_t) plain = BLAS_CONST(OP_N), transposed = BLAS_CONST(OP_T);
  set(operation, LT_CONST(MATMUL_DESC_TRANSA), problem.input.is_row_major() ? plain : transposed);
  set(operation, LT_CONST(MATMUL_DESC_TRANSB),
      problem.grad_output.is_row_major() ? transposed : plain);
#ifndef FUSED_WGRAD_ROCM
  if (problem.sm_margin > 0) {
    set<int32_t>(operation, LT_CONST(MATMUL_DESC_SM_COUNT_TARGET),
                 context.usable_sms(problem.sm_margin));
  }
#endif
}

std::vector<LtAlgorithm> LtMatmul::candidates(const WgradProblem& problem, int most,
                                              const Context& context) const {
  const auto preference =
      preference_for(problem.input.data, problem.grad_output.data, problem.main_grad);
  std::vector<LtAlgorithm> algorithms(most);
  int found = 0;
  const std::lock_guard lock(mutex_);
  const auto status = LT(MatmulAlgoGetHeuristic)(
      lt_handle(context), operation_.get(), input_.get(), grad_output_.get(), main_grad_.get(),
      main_grad_.get(), preference.get(), most, algorithms.data(), &found);
  algorithms.resize(status == BLAS_CONST(STATUS_SUCCESS) ? found : 0);
  const auto is_unusable = [](const LtAlgorithm& algorithm) {
    return algorithm.state != BLAS_CONST(STATUS_SUCCESS);
  };
  algorithms.erase(std::remove_if(algorithms.begin(), algorithms.end(), is_unusable),
                   algorithms.end());
  if (algorithms.size() < 2) return algorithms;
  // The tensor cores' error grows with the tokens in one sum. Tuning must not double the error of
  // the first choice, which is torch's.
  const auto is_less_accurate = [usual = token_parts(algorithms[0])](const LtAlgorithm& algorithm) {
    return 3 * token_parts(algorithm) < 2 * usual;
  };
  algorithms.erase(std::remove_if(algorithms.begin(), algorithms.end(), is_less_accurate),
                   algorithms.end());
  return algorithms;
}

bool LtMatmul::run(const WgradProblem& problem, const LtAlgorithm& algorithm,
                   const Context& context) const {
  const float alpha = 1.0f, beta = problem.overwrite ? 0.0f : 1.0f;
  const Scratch workspace =
      algorithm.workspaceSize > 0 ? context.allocate(algorithm.workspaceSize) : nullptr;
  void* output = problem.main_grad.data;
  const std::lock_guard lock(mutex_);
  const auto status = LT(Matmul)(
      lt_handle(context), operation_.get(), &alpha, problem.input.data, input_.get(),
      problem.grad_output.data, grad_output_.get(), &beta, output, main_grad_.get(), output,
      main_grad_.get(), &algorithm.algo, workspace.get(), algorithm.workspaceSize, context.stream);
  if (is_refusal(status)) return false;
  gpu::check(status, "the Lt library's matmul");
  return true;
}

}  // namespace fused_wgrad
