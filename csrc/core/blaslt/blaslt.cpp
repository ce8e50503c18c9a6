#include "blaslt.h"

#include <algorithm>

#include "../lru_cache.h"
#include "../tuning.h"
#include "lt_handle.h"
#include "lt_matmul.h"
#include "whole_grains.h"

namespace fused_wgrad::blaslt {
namespace {

constexpr int kMostCandidates = 8;
constexpr float kNoise = 0.015f;

struct Plan {
  std::shared_ptr<const LtMatmul> matmul;
  std::optional<LtAlgorithm> algorithm;
  bool awaits_tuning = false;
};

// Never destroyed: at exit, the library may be gone before them.
auto& plans = *new LruCache<ProblemKey, Plan>(kMostPlans);
auto& winners = *new LruCache<ProblemKey, LtAlgorithm>(kMostPlans);

Plan plan_for(const WgradProblem& problem, const Context& context) {
  if (lt_handle(context) == nullptr) return {};
  const ProblemKey key = exact_key(problem, context.device);
  if (const auto known = plans.find(key)) return *known;

  const RelaxedCapture relaxed;
  Plan plan;
  plan.matmul = std::make_shared<LtMatmul>(problem, context);
  const std::vector<LtAlgorithm> best = plan.matmul->candidates(problem, 1, context);
  if (!best.empty()) {
    plan.algorithm = best.front();
    plan.awaits_tuning = wants_tuning(problem);
  }
  return plans.put_if_absent(key, plan);
}

LtAlgorithm fastest(const std::vector<LtAlgorithm>& candidates, const LtMatmul& matmul,
                    const WgradProblem& problem, const Context& context) {
  const auto run = [&](int index, const WgradProblem& trial) {
    return matmul.run(trial, candidates[index], context);
  };
  std::vector<float> times = race(problem, candidates.size(), run, context);
  if (!times.empty()) times[0] *= 1 - kNoise;  // the heuristic's choice wins a close race
  // If all seem wrong, the operands have defeated the check, and the first is as good as any.
  return candidates[std::min_element(times.begin(), times.end()) - times.begin()];
}

LtAlgorithm tuned_algorithm(const Plan& plan, const WgradProblem& problem, const Context& context) {
  const RelaxedCapture relaxed;
  const std::vector<LtAlgorithm> candidates =
      plan.matmul->candidates(problem, kMostCandidates, context);
  if (candidates.size() < 2) return *plan.algorithm;

  const ProblemKey key = tuning_key(problem, context.device);
  std::optional<LtAlgorithm> winner = winners.find(key);
  if (!winner) {
    winner = winners.put_if_absent(key, fastest(candidates, *plan.matmul, problem, context));
  }
  // It may have won at another token count, so it is known to be valid only if it is offered again.
  for (const LtAlgorithm& candidate : candidates) {
    if (is_same_kernel(candidate, *winner)) return candidate;
  }
  return *plan.algorithm;
}

Plan tuned_plan(const WgradProblem& problem, const Context& context) {
  Plan plan = plan_for(problem, context);
  if (plan.awaits_tuning && !is_capturing(context.stream)) {
    plan.algorithm = tuned_algorithm(plan, problem, context);
    plan.awaits_tuning = false;
    plans.put(exact_key(problem, context.device), plan);
  }
  return plan;
}

bool all_have_plans(const WholeGrains& grains, const Context& context) {
  return std::all_of(grains.calls().begin(), grains.calls().end(), [&](const WgradProblem& call) {
    return plan_for(call, context).algorithm.has_value();
  });
}

bool run_call(const WgradProblem& call, const Context& context) {
  const Plan plan = tuned_plan(call, context);
  if (!plan.algorithm) return false;
  if (plan.matmul->run(call, *plan.algorithm, context)) return true;
  plans.put(exact_key(call, context.device), {});
  return false;
}

}  // namespace

bool supports(const WgradProblem& problem, const Context& context) {
  return all_have_plans(WholeGrains(problem, context), context);
}

bool tune(const WgradProblem& problem, const Context& context) {
  const WholeGrains grains(problem, context);
  if (!all_have_plans(grains, context)) return false;
  grains.fill(context.stream);
  return tuned_plan(grains.calls().front(), context).algorithm.has_value();
}

bool run(const WgradProblem& problem, const Context& context) {
  const WholeGrains grains(problem, context);
  const std::vector<WgradProblem>& calls = grains.calls();
  if (calls.size() > 1 && !all_have_plans(grains, context)) return false;
  grains.fill(context.stream);
  if (!run_call(calls.front(), context)) return false;
  if (calls.size() > 1 && !run_call(calls.back(), context)) {
    throw std::runtime_error(
        "the GEMM library refused tokens that it had accepted: main_grad is partly updated");
  }
  return true;
}

size_t plan_count() { return plans.size(); }

}  // namespace fused_wgrad::blaslt
