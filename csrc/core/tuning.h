// Choosing among kernels by timing them.
#pragma once

#include <array>
#include <functional>
#include <vector>

#include "wgrad.h"

namespace fused_wgrad {

// All that the choice of a kernel depends on.
using ProblemKey = std::array<int64_t, 21>;
ProblemKey exact_key(const WgradProblem& problem, int device);
// The same for every token count up to the next power of two, so that one timing serves them all.
ProblemKey tuning_key(const WgradProblem& problem, int device);

// The largest power of two, up to 256, that divides the address.
uint32_t alignment_of(const void* data);

// Under `least_flops`, and with a gradient that is quickly moved: at few tokens, that sets the
// time.
bool is_short(const WgradProblem& problem, double least_flops);

// False in deterministic mode, and where the GEMM is too short for the choice to matter.
bool wants_tuning(const WgradProblem& problem);

bool is_capturing(gpu::Stream stream);

// Allows the calls that set up a kernel while this or another thread captures a graph.
class RelaxedCapture {
 public:
  RelaxedCapture() { GPU_CHECK(GPU(ThreadExchangeStreamCaptureMode)(&mode_)); }
  ~RelaxedCapture() { static_cast<void>(GPU(ThreadExchangeStreamCaptureMode)(&mode_)); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  GPU(StreamCaptureMode) mode_ = GPU(StreamCaptureModeRelaxed);
};

// The microseconds that run(candidate, trial) takes for each candidate, where `trial` is the
// problem with scratch in place of main_grad. They are infinite for one that returns false, or
// whose result is wrong. Returns nothing when memory is short. Waits for the stream, which must not
// be capturing.
std::vector<float> race(const WgradProblem& problem, int candidates,
                        const std::function<bool(int, const WgradProblem&)>& run,
                        const Context& context);

// How many races have been timed in this process.
int64_t tuning_count();

}  // namespace fused_wgrad
