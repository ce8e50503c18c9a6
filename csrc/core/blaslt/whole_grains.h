// cuBLASLt's split-K kernels can leave out the tokens past a multiple of 64, and report success.
// Which kernels do so changes with the library's version, so none is ever given such a count.
#pragma once

#include <vector>

#include "../wgrad.h"

namespace fused_wgrad {

constexpr int64_t kTokenGrain = 64;

constexpr bool is_ragged(int64_t tokens) {
  return tokens > kTokenGrain && tokens % kTokenGrain != 0;
}

// A problem as calls that are not ragged: as it is, copied and padded with zeros, or as its whole
// grains and then the rest.
class WholeGrains {
 public:
  WholeGrains(const WgradProblem& problem, const Context& context);

  // Whether main_grad is written twice, which would round a 16-bit one twice.
  static bool takes_two_calls(const WgradProblem& problem);

  const std::vector<WgradProblem>& calls() const { return calls_; }

  // Queues the copies that the calls read, if there are any.
  void fill(gpu::Stream stream) const;

 private:
  WgradProblem given_;
  std::vector<WgradProblem> calls_;
  Scratch padded_;
};

}  // namespace fused_wgrad
