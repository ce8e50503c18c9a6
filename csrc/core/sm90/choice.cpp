// Whether this kernel or cuBLASLt runs a layer, and in which tiling. cuBLASLt has hundreds of
// kernels, and no rule foresees when one of them suits a shape, so they race once for each layer.
#include <algorithm>
#include <cmath>

#include "../blaslt/blaslt.h"
#include "../blaslt/whole_grains.h"
#include "../lru_cache.h"
#include "../staging.h"
#include "../tuning.h"
#include "sm90.h"

namespace fused_wgrad::sm90 {
namespace {

constexpr double kLeastFlops = 1e9;
// Where nothing may be timed, this kernel takes gradients of five waves of tiles or more.
constexpr int64_t kLargeGradient = int64_t{1} << 24;
constexpr int kFewTokens = 1024, kHostBoundTokens = 512;

// A race is run on a free GPU. Beside communication the library loses far more than this share.
constexpr float kAllowance = 0.015f;

struct Verdict {
  Tiling tiling;
  float microseconds_behind;  // the rival's product
};

auto& verdicts = *new LruCache<ProblemKey, Verdict>(blaslt::kMostPlans);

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

// The library then needs a second launch, which costs more than this kernel can lose.
bool has_few_ragged_tokens(const WgradProblem& problem) {
  return is_ragged(problem.tokens()) && problem.tokens() <= kFewTokens;
}

// On a small gradient, it is taken to be behind by less than any extra saves.
Verdict guessed(const WgradProblem& problem, const Context& context) {
  return {promising_tilings(problem, context)[0],
          gradient_size(problem) >= kLargeGradient ? 0.0f : 1.0f};
}

Verdict raced(const WgradProblem& problem, const Rival& rival, const Context& context) {
  const std::vector<Tiling> tilings = promising_tilings(problem, context);
  // Tuned first, so that the two races do not hold their scratch at once.
  if (!needs_staging(problem)) blaslt::tune(problem, context);
  const auto run_candidate = [&](int candidate, const WgradProblem& trial) {
    if (candidate == 0) return rival(trial);
    run(trial, {}, tilings[candidate - 1], context);
    return true;
  };
  const std::vector<float> times = race(problem, 1 + tilings.size(), run_candidate, context);
  if (times.empty() || std::isinf(*std::min_element(times.begin(), times.end()))) {
    return guessed(problem, context);
  }
  const auto best = std::min_element(times.begin() + 1, times.end());
  return {tilings[best - times.begin() - 1], *best * (1 - kAllowance) - times[0]};
}

Verdict verdict_on(const WgradProblem& problem, const Rival& rival, const Context& context) {
  if (!wants_tuning(problem)) return guessed(problem, context);
  const ProblemKey key = tuning_key(problem, context.device);
  if (const auto known = verdicts.find(key)) return *known;
  if (is_capturing(context.stream)) return guessed(problem, context);
  return verdicts.put_if_absent(key, raced(problem, rival, context));
}

}  // namespace

bool is_host_bound(const WgradProblem& problem, const Context& context) {
  return problem.tokens() <= kHostBoundTokens && is_short(problem, kLeastFlops) &&
         !problem.deterministic && !is_capturing(context.stream);
}

bool is_too_short(const WgradProblem& problem) {
  return is_short(problem, kLeastFlops) && !has_few_ragged_tokens(problem);
}

Choice choose(const WgradProblem& problem, const WgradExtras& extras, const Rival& rival,
              const Context& context) {
  const Verdict verdict = verdict_on(problem, rival, context);
  if (!wants_tuning(problem) && has_few_ragged_tokens(problem)) return {verdict.tiling, true};
  return {verdict.tiling, verdict.microseconds_behind <= microseconds_saved(problem, extras)};
}

}  // namespace fused_wgrad::sm90
