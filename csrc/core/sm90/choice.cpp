// Whether this kernel or cuBLASLt runs a layer, and in which tiling. cuBLASLt has hundreds of
// kernels, and no rule foresees when one of them suits a shape, so they race once for each layer.
#include <algorithm>
#include <atomic>

#include "../blaslt.h"
#include "../lru_cache.h"
#include "../tuning.h"
#include "sm90.h"

namespace fused_wgrad::sm90 {
namespace {

constexpr double kLeastFlops = 1e9;
// Where nothing may be timed, this kernel takes gradients of five waves of tiles or more.
constexpr int64_t kLargeGradient = int64_t{1} << 24;
// What a separate pass for the norm costs.
constexpr float kNormMicroseconds = 4, kNormBytesPerMicrosecond = 3e6;

struct Verdict {
  Tiling tiling;
  bool wins, wins_with_norm;
};

auto& verdicts = *new LruCache<ProblemKey, Verdict>(blaslt::kMostPlans);
std::atomic<Tiling> forced{Tiling{0, 0}};

int64_t gradient_size(const WgradProblem& problem) {
  return problem.out_features() * problem.in_features();
}

Verdict guessed(const WgradProblem& problem, const Context& context) {
  return {promising_tilings(problem, context)[0], gradient_size(problem) >= kLargeGradient, true};
}

Verdict raced(const WgradProblem& problem, const Context& context) {
  const auto tilings = promising_tilings(problem, context);
  const int library = tilings.size();
  // Tuned first, so that the two races do not hold their scratch at once.
  bool library_runs = blaslt::tune(problem, context);
  const auto run_candidate = [&](int candidate, const WgradProblem& trial) {
    if (candidate < library) return run(trial, {}, tilings[candidate], context);
    library_runs &= blaslt::run(trial, context);
  };
  const std::vector<float> times = race(problem, library + 1, run_candidate, context);
  if (times.empty()) return guessed(problem, context);
  const auto best = std::min_element(times.begin(), times.begin() + library);
  const float behind = library_runs ? *best - times[library] : 0;
  const float norm_pass =
      kNormMicroseconds + gradient_size(problem) * sizeof(float) / kNormBytesPerMicrosecond;
  return {tilings[best - times.begin()], behind <= 0, behind <= norm_pass};
}

Verdict verdict_on(const WgradProblem& problem, const Context& context) {
  if (!wants_tuning(problem)) return guessed(problem, context);
  const ProblemKey key = tuning_key(problem, context.device);
  if (const auto known = verdicts.find(key)) return *known;
  if (is_capturing(context.stream)) return guessed(problem, context);
  const Verdict verdict = raced(problem, context);
  verdicts.put(key, verdict);
  return verdict;
}

}  // namespace

std::optional<Tiling> choose(const WgradProblem& problem, const WgradExtras& extras,
                             Backend backend, const Context& context) {
  if (const Tiling tiling = forced; tiling.columns != 0) return tiling;
  if (backend == Backend::kAuto && problem.flops() < kLeastFlops) return std::nullopt;
  const Verdict verdict = verdict_on(problem, context);
  // A separate pass for the bias costs more than this kernel is ever behind.
  const bool takes = backend == Backend::kSm90 || extras.bias_grad != nullptr ||
                     (extras.sq_norm != nullptr ? verdict.wins_with_norm : verdict.wins);
  return takes ? std::optional(verdict.tiling) : std::nullopt;
}

void force_tiling(std::optional<Tiling> tiling) { forced = tiling.value_or(Tiling{0, 0}); }

}  // namespace fused_wgrad::sm90
