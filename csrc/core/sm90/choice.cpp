// Whether this kernel or cuBLASLt runs a layer, and in which tiling. cuBLASLt has hundreds of
// kernels, and no rule foresees when one of them suits a shape, so they race once for each layer.
#include <algorithm>
#include <atomic>

#include "../blaslt/blaslt.h"
#include "../lru_cache.h"
#include "../tuning.h"
#include "sm90.h"

namespace fused_wgrad::sm90 {
namespace {

constexpr double kLeastFlops = 1e9;
// Where nothing may be timed, this kernel takes gradients of five waves of tiles or more.
constexpr int64_t kLargeGradient = int64_t{1} << 24;

struct Verdict {
  Tiling tiling;
  float microseconds_behind;  // cuBLASLt's product
};

auto& verdicts = *new LruCache<ProblemKey, Verdict>(blaslt::kMostPlans);
std::atomic<Tiling> forced{Tiling{0, 0}};

int64_t gradient_size(const WgradProblem& problem) {
  return problem.out_features() * problem.in_features();
}

// What the extras cost after cuBLASLt, as passes of their own on an H100.
float microseconds_saved(const WgradProblem& problem, const WgradExtras& extras) {
  const float gradient_bytes = gradient_size(problem) * sizeof(float);
  const float grad_output_bytes =
      problem.tokens() * problem.out_features() * size_of(problem.grad_output.dtype);
  return (extras.sq_norm ? 4 + gradient_bytes / 3e6f : 0) +
         (extras.bias_grad ? 12 + grad_output_bytes / 2.5e6f : 0);
}

// On a small gradient, it is taken to be behind by less than any extra saves.
Verdict guessed(const WgradProblem& problem, const Context& context) {
  return {promising_tilings(problem, context)[0],
          gradient_size(problem) >= kLargeGradient ? 0.0f : 1.0f};
}

Verdict raced(const WgradProblem& problem, const Context& context) {
  const auto tilings = promising_tilings(problem, context);
  // Tuned first, so that the two races do not hold their scratch at once.
  bool library_runs = blaslt::tune(problem, context);
  const auto run_candidate = [&](int candidate, const WgradProblem& trial) {
    if (candidate > 0) return run(trial, {}, tilings[candidate - 1], context);
    library_runs &= blaslt::run(trial, context);
  };
  const std::vector<float> times = race(problem, 1 + tilings.size(), run_candidate, context);
  if (times.empty()) return guessed(problem, context);
  const auto best = std::min_element(times.begin() + 1, times.end());
  return {tilings[best - times.begin() - 1], library_runs ? *best - times[0] : 0};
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
  if (backend == Backend::kAuto && is_short(problem, kLeastFlops)) return std::nullopt;
  const Verdict verdict = verdict_on(problem, context);
  const bool takes = backend == Backend::kSm90 ||
                     verdict.microseconds_behind <= microseconds_saved(problem, extras);
  return takes ? std::optional(verdict.tiling) : std::nullopt;
}

void force_tiling(std::optional<Tiling> tiling) { forced = tiling.value_or(Tiling{0, 0}); }

}  // namespace fused_wgrad::sm90
