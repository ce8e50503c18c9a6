#include "blaslt.h"

#include <algorithm>
#include <atomic>
#include <limits>

#include "lru_cache.h"
#include "lt_handle.h"
#include "lt_matmul.h"
#include "tuning.h"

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

std::atomic<bool> no_algorithm{false};

Plan plan_for(const WgradProblem& problem, const Context& context) {
  if (no_algorithm || lt_handle(context) == nullptr) return {};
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
  plans.put(key, plan);
  return plan;
}

LtAlgorithm tuned_algorithm(const Plan& plan, const WgradProblem& problem, const Context& context) {
  const RelaxedCapture relaxed;
  const std::vector<LtAlgorithm> candidates =
      plan.matmul->candidates(problem, kMostCandidates, context);
  if (candidates.size() < 2) return *plan.algorithm;

  const ProblemKey key = tuning_key(problem, context.device);
  if (const auto winner = winners.find(key)) {
    // It won at another token count, so it is known to be valid only if it is offered again.
    for (const LtAlgorithm& candidate : candidates) {
      if (is_same_kernel(candidate, *winner)) return candidate;
    }
    return *plan.algorithm;
  }
  std::vector<bool> refused(candidates.size());
  const auto run = [&](int index, const WgradProblem& trial) {
    if (!plan.matmul->run(trial, candidates[index], context)) refused[index] = true;
  };
  std::vector<float> times = race(problem, candidates.size(), run, context);
  if (!times.empty()) times[0] *= 1 - kNoise;  // the heuristic's choice wins a close race
  for (size_t index = 0; index < times.size(); ++index) {
    if (refused[index]) times[index] = std::numeric_limits<float>::infinity();
  }
  const LtAlgorithm& fastest =
      candidates[std::min_element(times.begin(), times.end()) - times.begin()];
  winners.put(key, fastest);
  return fastest;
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

}  // namespace

bool supports(const WgradProblem& problem, const Context& context) {
  return plan_for(problem, context).algorithm.has_value();
}

bool tune(const WgradProblem& problem, const Context& context) {
  return tuned_plan(problem, context).algorithm.has_value();
}

bool run(const WgradProblem& problem, const Context& context) {
  const Plan plan = tuned_plan(problem, context);
  if (!plan.algorithm) return false;
  if (plan.matmul->run(problem, *plan.algorithm, context)) return true;
  plans.put(exact_key(problem, context.device), {});
  return false;
}

size_t plan_count() { return plans.size(); }

void pretend_no_algorithm(bool enabled) { no_algorithm = enabled; }

}  // namespace fused_wgrad::blaslt
