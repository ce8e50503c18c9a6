// Cross-entropy straight from a head's logits, with no wider copy of them. Sums are in fp32.
#pragma once

#include "types.h"

namespace fused_wgrad {

// The softmax sees `cap * tanh(scale * logit / cap)`, or `scale * logit` if `cap` is zero.
struct CrossEntropyProblem {
  Matrix logits;           // tokens x classes, with a column stride of 1
  const int64_t* targets;  // one out of range stops the kernel with an error, as in torch
  float* normalizers;      // tokens x 2: each row's maximum, and the log of its sum of exponentials
  int64_t ignore_index;
  float label_smoothing;
  float scale;
  float cap;
};

// Writes each token's loss, and its normalizers.
void cross_entropy(const CrossEntropyProblem& problem, float* losses, const Context& context);

struct MeanLossProblem {
  const float* losses;
  const int64_t* targets;
  int64_t tokens;
  int64_t ignore_index;
  float* mean;
  float* count;  // of the tokens that are not ignored
};

// Writes the mean and the count.
void mean_loss(const MeanLossProblem& problem, const Context& context);

struct LossGradients {
  const float* losses;  // token i's is `losses[i * stride] / *count`
  int64_t stride;
  const float* count;  // null stands for 1
  Matrix logits;       // the logits themselves, or other memory with a column stride of 1
};

// Writes `gradients.logits`.
void cross_entropy_backward(const CrossEntropyProblem& problem, const LossGradients& gradients,
                            const Context& context);

}  // namespace fused_wgrad
