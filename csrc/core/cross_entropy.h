// Cross-entropy straight from a head's logits, with no wider copy of them. Sums are in fp32.
#pragma once

#include "types.h"

namespace fused_wgrad {

// The softmax sees `cap * tanh(scale * logit / cap)`, or `scale * logit` if `cap` is zero.
struct CrossEntropyProblem {
  Matrix logits;           // tokens x classes, with aligned rows, padded to whole vectors
  const int64_t* targets;  // one out of range trips a device assertion, as in torch
  float* normalizers;      // tokens x 2: each row's maximum, and the log of its sum of exponentials
  int64_t ignore_index;
  float label_smoothing;
  float scale;
  float cap;
};

// Writes each token's loss, and its normalizers.
void cross_entropy(const CrossEntropyProblem& problem, float* losses, const Context& context);

// Replaces the logits with their gradient. Token i's loss has `grad_losses[i * stride]`.
void cross_entropy_backward(const CrossEntropyProblem& problem, const float* grad_losses,
                            int64_t stride, const Context& context);

}  // namespace fused_wgrad
