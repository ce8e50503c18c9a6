// Which kernel runs a weight gradient.
#include <utility>

#include "blaslt/blaslt.h"
#include "staging.h"
#include "wgrad.h"

#ifdef FUSED_WGRAD_SM90
#include "sm90/sm90.h"
#endif

namespace fused_wgrad {
namespace {

// The stride of a dimension of size one means nothing, so give it one that every kernel accepts.
Matrix tidied(Matrix matrix) {
  if (matrix.columns == 1) matrix.column_stride = 1;
  if (matrix.rows == 1) {
    matrix.row_stride = matrix.column_stride == 1 ? round_up(matrix.columns, kVectorBytes) : 1;
  }
  return matrix;
}

WgradProblem tidied(WgradProblem problem) {
  for (Matrix* matrix : {&problem.input, &problem.grad_output, &problem.main_grad}) {
    *matrix = tidied(*matrix);
  }
  return problem;
}

// Runs the Hopper kernel, unless it cannot or cuBLASLt is expected to be faster.
bool try_sm90([[maybe_unused]] const WgradProblem& problem,
              [[maybe_unused]] const WgradExtras& extras, [[maybe_unused]] Backend backend,
              [[maybe_unused]] const Context& context) {
#ifdef FUSED_WGRAD_SM90
  if (backend == Backend::kBlasLt || !sm90::supports(problem, context)) return false;
  const auto tiling = sm90::choose(problem, extras, backend, context);
  if (tiling) sm90::run(problem, extras, *tiling, context);
  return tiling.has_value();
#else
  return false;
#endif
}

}  // namespace

Outcome wgrad(const WgradProblem& given, const WgradExtras& extras, Backend backend,
              const Context& context) {
  WgradProblem problem = tidied(given);
  if (try_sm90(problem, extras, backend, context)) return Outcome::kWithExtras;
  if (backend == Backend::kSm90) return Outcome::kUnsupported;

  if (!problem.main_grad.is_row_major() && problem.main_grad.transposed().is_row_major()) {
    std::swap(problem.input, problem.grad_output);
    problem.main_grad = problem.main_grad.transposed();
  }
  const auto supports = [&](const WgradProblem& panel) { return blaslt::supports(panel, context); };
  const auto multiply = [&](const WgradProblem& part) {
    return try_sm90(part, {}, backend, context) || blaslt::run(part, context);
  };
  const bool done =
      needs_staging(problem) ? run_staged(problem, supports, multiply, context) : multiply(problem);
  return done ? Outcome::kProductOnly : Outcome::kUnsupported;
}

bool grouped_wgrad([[maybe_unused]] const GroupedProblem& given,
                   [[maybe_unused]] const Context& context) {
#ifdef FUSED_WGRAD_SM90
  GroupedProblem problem = given;
  problem.layer = tidied(given.layer);
  return sm90::run_grouped(problem, context);
#else
  return false;
#endif
}

}  // namespace fused_wgrad
