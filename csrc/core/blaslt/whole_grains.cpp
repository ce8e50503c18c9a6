#include "whole_grains.h"

#include "../staging.h"

namespace fused_wgrad {
namespace {

int64_t padded_stride(const Matrix& operand) { return round_up(operand.columns, kVectorBytes); }

int64_t padded_bytes(const Matrix& operand) {
  return round_up(operand.rows, kTokenGrain) * padded_stride(operand) * size_of(operand.dtype);
}

// A second call reads and writes the gradient again. Padding does that to the operands.
bool pads(const WgradProblem& problem) {
  const int64_t bytes = padded_bytes(problem.input) + padded_bytes(problem.grad_output);
  return problem.input.is_row_major() && problem.grad_output.is_row_major() &&
         bytes <= kMostStagingBytes &&
         bytes <= problem.out_features() * problem.in_features() * size_of(DType::kFloat32);
}

Matrix padded_at(void* data, const Matrix& operand) {
  return {data,
          operand.dtype,
          round_up(operand.rows, kTokenGrain),
          operand.columns,
          padded_stride(operand),
          1};
}

WgradProblem token_range(WgradProblem problem, int64_t first, int64_t count) {
  problem.input = problem.input.row_range(first, count);
  problem.grad_output = problem.grad_output.row_range(first, count);
  return problem;
}

}  // namespace

bool WholeGrains::takes_two_calls(const WgradProblem& problem) {
  return is_ragged(problem.tokens()) && !pads(problem);
}

WholeGrains::WholeGrains(const WgradProblem& problem, const Context& context)
    : given_(problem), calls_{problem} {
  if (takes_two_calls(problem)) {
    const int64_t rest = problem.tokens() % kTokenGrain, whole = problem.tokens() - rest;
    calls_ = {token_range(problem, 0, whole), token_range(problem, whole, rest)};
    calls_[1].overwrite = false;
    calls_[1].deterministic = true;  // each count would have a race of its own
  } else if (is_ragged(problem.tokens())) {
    const int64_t input_bytes = padded_bytes(problem.input);
    padded_ = context.allocate(input_bytes + padded_bytes(problem.grad_output));
    char* start = static_cast<char*>(padded_.get());
    calls_[0].input = padded_at(start, problem.input);
    calls_[0].grad_output = padded_at(start + input_bytes, problem.grad_output);
  }
}

void WholeGrains::fill(gpu::Stream stream) const {
  if (!padded_) return;
  copy_and_pad(given_.input, calls_[0].input, stream);
  copy_and_pad(given_.grad_output, calls_[0].grad_output, stream);
}

}  // namespace fused_wgrad
