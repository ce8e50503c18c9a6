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

bool fits_sm90([[maybe_unused]] const WgradProblem& problem, [[maybe_unused]] Backend backend,
               [[maybe_unused]] const Context& context) {
#ifdef FUSED_WGRAD_SM90
  const bool may =
      backend == Backend::kSm90 ? sm90::has_extras(problem) : backend == Backend::kAuto;
  return may && sm90::supports(problem, context);
#else
  return false;
#endif
}

Outcome dispatch(WgradProblem problem, const WgradExtras& extras, Backend backend,
                 const Context& context);

// Through the library, or through scratch whose panels may run on either kernel.
bool run_otherwise(WgradProblem problem, Backend backend, const Context& context) {
  if (!problem.main_grad.is_row_major() && problem.main_grad.transposed().is_row_major()) {
    std::swap(problem.input, problem.grad_output);
    problem.main_grad = problem.main_grad.transposed();
    return dispatch(problem, {}, backend, context) != Outcome::kUnsupported;
  }
  if (!needs_staging(problem)) return blaslt::run(problem, context);
  const auto supports = [&](const WgradProblem& panel) {
    return fits_sm90(panel, backend, context) || blaslt::supports(panel, context);
  };
  const auto run = [&](const WgradProblem& panel) {
    return fits_sm90(panel, backend, context)
               ? dispatch(panel, {}, backend, context) != Outcome::kUnsupported
               : blaslt::run(panel, context);
  };
  return run_staged(problem, supports, run, context);
}

#ifdef FUSED_WGRAD_SM90
// For a problem that the Hopper kernel can take. Unless that one was named, the library may win.
Outcome run_on_hopper(const WgradProblem& problem, const WgradExtras& extras, Backend backend,
                      const Context& context) {
  const bool is_auto = backend == Backend::kAuto, has_extras = sm90::has_extras(problem);
  const WgradExtras offered = has_extras ? extras : WgradExtras{};
  const auto rival = [&](const WgradProblem& it) {
    return run_otherwise(it, Backend::kAuto, context);
  };
  sm90::Tiling tiling{sm90::kAllNarrow};  // whole tiles, which take one launch
  if (!(is_auto && sm90::is_host_bound(problem, context))) {
    if (is_auto && sm90::is_too_short(problem) && rival(problem)) return Outcome::kProductOnly;
    const sm90::Choice choice = sm90::choose(problem, offered, rival, context);
    if (is_auto && !choice.beats_rival && rival(problem)) return Outcome::kProductOnly;
    tiling = choice.tiling;
  }
  sm90::run(problem, offered, tiling, context);
  return has_extras ? Outcome::kWithExtras : Outcome::kProductOnly;
}
#endif

Outcome dispatch(WgradProblem problem, [[maybe_unused]] const WgradExtras& extras, Backend backend,
                 const Context& context) {
#ifdef FUSED_WGRAD_SM90
  if (fits_sm90(problem, backend, context)) return run_on_hopper(problem, extras, backend, context);
#endif
  const bool done = backend != Backend::kSm90 && run_otherwise(problem, backend, context);
  return done ? Outcome::kProductOnly : Outcome::kUnsupported;
}

}  // namespace

Outcome wgrad(const WgradProblem& problem, const WgradExtras& extras, Backend backend,
              const Context& context) {
  return dispatch(tidied(problem), extras, backend, context);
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
