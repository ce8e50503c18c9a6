#include "tuning.h"

#include <algorithm>
#include <atomic>
#include <limits>
#include <numeric>
#include <vector>

#include "blaslt/whole_grains.h"
#include "spot_check.h"

namespace fused_wgrad {
namespace {

constexpr double kLeastFlopsToTune = 2e9;
constexpr int64_t kLeastElements = int64_t{1} << 20;
constexpr int kLeastRounds = 4, kMostRounds = 12;
constexpr double kFlopsPerCandidate = 3e12;
constexpr double kMostFlopsToTimeTwice = 5e10;
constexpr size_t kFlushBytes = size_t{128} << 20;  // more than the L2 cache
constexpr size_t kSpareBytes = size_t{256} << 20;
constexpr uint32_t kFullAlignment = 256;

std::atomic<int64_t> races{0};

class Event {
 public:
  Event() { GPU_CHECK(GPU(EventCreate)(&event_)); }
  ~Event() { static_cast<void>(GPU(EventDestroy)(event_)); }
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;

  void record(gpu::Stream stream) { GPU_CHECK(GPU(EventRecord)(event_, stream)); }

  float milliseconds_since(const Event& start) const {
    float elapsed = 0;
    GPU_CHECK(GPU(EventSynchronize)(event_));
    GPU_CHECK(GPU(EventElapsedTime)(&elapsed, start.event_, event_));
    return elapsed;
  }

 private:
  GPU(Event_t) event_;
};

Scratch allocate_if_plentiful(size_t bytes, const Context& context) {
  size_t free = 0, total = 0;
  GPU_CHECK(GPU(MemGetInfo)(&free, &total));
  if (free < bytes + kSpareBytes) return nullptr;
  try {
    // The allocator may have a limit of its own, and candidates need their workspace too.
    const Scratch spare = context.allocate(kSpareBytes / 4);
    return context.allocate(bytes);
  } catch (const std::exception&) {
    return nullptr;
  }
}

ProblemKey make_key(const WgradProblem& problem, int device, int64_t tokens, bool exact_strides) {
  ProblemKey key{device,
                 tokens,
                 problem.out_features(),
                 problem.in_features(),
                 problem.overwrite,
                 problem.sm_margin,
                 problem.allow_tf32,
                 problem.deterministic,
                 is_ragged(problem.tokens())};  // which costs the library a pass
  auto next = key.begin() + 9;
  for (const Matrix& matrix : {problem.input, problem.grad_output, problem.main_grad}) {
    // A transposed operand's stride follows the token count; only its alignment matters to a race.
    const int64_t stride = matrix.is_row_major() ? matrix.row_stride : matrix.column_stride;
    *next++ = static_cast<int64_t>(matrix.dtype);
    *next++ = matrix.is_row_major();
    *next++ = exact_strides ? stride : stride * size_of(matrix.dtype) % kVectorBytes == 0;
    *next++ = alignment_of(matrix.data);
  }
  return key;
}

}  // namespace

ProblemKey exact_key(const WgradProblem& problem, int device) {
  return make_key(problem, device, problem.tokens(), true);
}

ProblemKey tuning_key(const WgradProblem& problem, int device) {
  int64_t tokens = 1;
  while (tokens < problem.tokens()) tokens *= 2;
  return make_key(problem, device, tokens, false);
}

uint32_t alignment_of(const void* data) {
  const uintptr_t address = reinterpret_cast<uintptr_t>(data) | kFullAlignment;
  return address & -address;
}

bool is_short(const WgradProblem& problem, double least_flops) {
  return problem.flops() < least_flops &&
         problem.out_features() * problem.in_features() < kLeastElements;
}

bool wants_tuning(const WgradProblem& problem) {
  return !problem.deterministic && !is_short(problem, kLeastFlopsToTune);
}

bool is_capturing(gpu::Stream stream) {
  GPU(StreamCaptureStatus) status;
  GPU_CHECK(GPU(StreamIsCapturing)(stream, &status));
  return status != GPU(StreamCaptureStatusNone);
}

std::vector<float> race(const WgradProblem& problem, int candidates,
                        const std::function<bool(int, const WgradProblem&)>& run,
                        const Context& context) {
  const RelaxedCapture relaxed;
  const Matrix& output = problem.main_grad;
  // A short kernel is timed twice in a row, on two gradients unless one outgrows the cache.
  const int calls = problem.flops() <= kMostFlopsToTimeTwice ? 2 : 1;
  const size_t each =
      round_up(output.rows * output.row_stride * size_of(output.dtype), kFullAlignment);
  const int gradients = each < kFlushBytes ? calls : 1;
  // Aligned as the gradient is, the trial shares its plan.
  const size_t first = kFlushBytes + alignment_of(output.data) % kFullAlignment;
  const size_t bytes = first + gradients * each;
  const Scratch scratch = allocate_if_plentiful(bytes, context);
  if (!scratch) return {};
  char* const start = static_cast<char*>(scratch.get());
  const auto clear = [&](size_t offset, size_t count) {
    GPU_CHECK(GPU(MemsetAsync)(start + offset, 0, count, context.stream));
  };
  const auto trial_of = [&](int call) {
    WgradProblem trial = problem;
    trial.main_grad.data = start + first + call % gradients * each;
    return trial;
  };
  std::vector<int> is_wrong(candidates), refused(candidates);
  const auto run_trial = [&](int candidate, int call) {
    refused[candidate] |= !run(candidate, trial_of(call));
  };
  clear(0, bytes);
  for (int candidate = 0; candidate < candidates; ++candidate) {
    clear(first, each);
    run_trial(candidate, 0);  // also loads it
    spot_check(trial_of(0), reinterpret_cast<int*>(start) + candidate, context.stream);
  }
  GPU_CHECK(GPU(MemcpyAsync)(is_wrong.data(), start, candidates * sizeof(int),
                             GPU(MemcpyDeviceToHost), context.stream));
  GPU_CHECK(GPU(StreamSynchronize)(context.stream));

  // The clock drifts as the card warms up, so rounds go forwards and backwards in turn.
  const auto candidate_at = [&](int turn) {
    return turn / candidates % 2 ? candidates - 1 - turn % candidates : turn % candidates;
  };
  const int rounds =
      std::clamp<double>(kFlopsPerCandidate / problem.flops(), kLeastRounds, kMostRounds);
  const int turns = rounds * candidates;
  std::vector<Event> starts(turns), ends(turns);
  for (int turn = 0; turn < turns; ++turn) {
    // In training, a gradient is never still in the cache. This also lets the host run ahead.
    clear(0, kFlushBytes);
    starts[turn].record(context.stream);
    for (int call = 0; call < calls; ++call) run_trial(candidate_at(turn), call);
    ends[turn].record(context.stream);
  }

  std::vector<std::vector<float>> times(candidates);
  for (int turn = 0; turn < turns; ++turn) {
    times[candidate_at(turn)].push_back(ends[turn].milliseconds_since(starts[turn]));
  }
  const int kept = rounds * 3 / 4;  // the slowest may have been interrupted
  std::vector<float> scores;
  for (int candidate = 0; candidate < candidates; ++candidate) {
    std::vector<float>& its = times[candidate];
    std::sort(its.begin(), its.end());
    const float sum = std::accumulate(its.begin(), its.begin() + kept, 0.0f);
    const bool is_out = refused[candidate] || is_wrong[candidate];
    scores.push_back(is_out ? std::numeric_limits<float>::infinity() : sum * 1000 / (kept * calls));
  }
  ++races;
  return scores;
}

int64_t tuning_count() { return races; }

}  // namespace fused_wgrad
