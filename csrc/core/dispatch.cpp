// Which kernel runs a weight gradient.
#include <utility>

#include "blaslt.h"
#include "lru_cache.h"
#include "staging.h"
#include "tuning.h"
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

#ifdef FUSED_WGRAD_SM90
constexpr double kLeastFlopsForSm90 = 1e9;
// From this many elements on (four waves of tiles), the Hopper kernel needs no trial.
constexpr int64_t kLargeGradient = int64_t{1} << 24;

auto& sm90_won = *new LruCache<ProblemKey, bool>(blaslt::kMostPlans);

void run_sm90(const WgradProblem& problem, const WgradExtras& extras, const Context& context) {
  sm90::run(problem, extras, sm90::choose_tiling(problem, context), context);
}

// With few tiles, the winner is whoever has a tile that happens to fill the SMs. cuBLASLt has
// hundreds, so no rule of ours can foresee it.
bool sm90_wins_race(const WgradProblem& problem, const Context& context) {
  const ProblemKey key = tuning_key(problem, context.device);
  if (const auto known = sm90_won.find(key)) return *known;
  if (is_capturing(context.stream) || !blaslt::supports(problem, context)) return true;
  const auto run = [&](int candidate, const WgradProblem& trial) {
    if (candidate == 0 || !blaslt::run(trial, context)) run_sm90(trial, {}, context);
  };
  const bool won = fastest_candidate(problem, 2, run, context) == 0;
  sm90_won.put(key, won);
  return won;
}

bool sm90_takes(const WgradProblem& problem, const WgradExtras& extras, Backend backend,
                const Context& context) {
  if (backend == Backend::kBlasLt || !sm90::supports(problem, context)) return false;
  if (backend == Backend::kSm90) return true;
  if (problem.flops() < kLeastFlopsForSm90) return false;
  // After cuBLASLt, each extra would cost a pass of its own.
  if (extras.bias_grad != nullptr || extras.sq_norm != nullptr) return true;
  if (problem.out_features() * problem.in_features() >= kLargeGradient) return true;
  return !wants_tuning(problem) || sm90_wins_race(problem, context);
}
#else
bool sm90_takes(const WgradProblem&, const WgradExtras&, Backend, const Context&) { return false; }
void run_sm90(const WgradProblem&, const WgradExtras&, const Context&) {}
#endif

bool run_product(const WgradProblem& problem, Backend backend, const Context& context) {
  if (!sm90_takes(problem, {}, backend, context)) return blaslt::run(problem, context);
  run_sm90(problem, {}, context);
  return true;
}

}  // namespace

Outcome wgrad(const WgradProblem& given, const WgradExtras& extras, Backend backend,
              const Context& context) {
  WgradProblem problem = tidied(given);
  if (sm90_takes(problem, extras, backend, context)) {
    run_sm90(problem, extras, context);
    return Outcome::kWithExtras;
  }
  if (backend == Backend::kSm90) return Outcome::kUnsupported;

  if (!problem.main_grad.is_row_major() && problem.main_grad.transposed().is_row_major()) {
    std::swap(problem.input, problem.grad_output);
    problem.main_grad = problem.main_grad.transposed();
  }
  const auto supports = [&](const WgradProblem& panel) { return blaslt::supports(panel, context); };
  const auto run = [&](const WgradProblem& panel) {
    if (!run_product(panel, backend, context)) throw std::logic_error("a panel lost its algorithm");
  };
  const bool done = needs_staging(problem) ? run_staged(problem, supports, run, context)
                                           : run_product(problem, backend, context);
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
