// Norms, scaling and updates of many tensors at once. Tensors may differ in dtype, start at any
// element and be empty. Results do not depend on the order in which threads run.
#pragma once

#include <vector>

#include "types.h"

namespace fused_wgrad {

// `value`, times `*pointer` if there is one.
struct Factor {
  float value = 1.0f;
  const float* pointer = nullptr;
};

// Set to 1 when a result is not finite, and never cleared.
struct Flag {
  void* data = nullptr;
  bool is_float = false;  // int32 otherwise
};

enum class NormKind { kL2, kSumOfSquares, kMaxAbs };

struct NormRequest {
  NormKind kind = NormKind::kL2;
  Factor inv_scale;  // applied to each element before it is squared
  float* total = nullptr;
  float* per_tensor = nullptr;  // optional
  Flag found_inf;
};

void list_norm(const std::vector<Span>& tensors, const NormRequest& request,
               const Context& context);

// The `segments + 1` boundaries of a flat buffer's segments. Each is clamped to lie between the one
// before it and the buffer's end.
struct Offsets {
  const int64_t* data;
  int64_t segments;
  bool on_host;
};

void segment_norm(const Span& flat, const Offsets& offsets, const NormRequest& request,
                  const Context& context);

// destinations[i] = sources[i] * factor. A pair is the same memory or does not overlap.
// `found_inf` tells of the sources.
void scale(const std::vector<Span>& sources, const std::vector<Span>& destinations, float factor,
           Flag found_inf, const Context& context);

// Multiplies by max_norm / (*norm + 1e-6) if that is below 1, and moves no data otherwise.
void clip(const std::vector<Span>& tensors, const float* norm, float max_norm,
          const Context& context);

// What a gradient is multiplied by as it is read.
struct GradientScaling {
  // Of the unscaled gradients. If it is not finite, the step is skipped. Optional, unless one of
  // the others is given.
  const float* norm;
  float max_norm;          // infinite for no clipping
  const float* inv_scale;  // optional
};

// Elements along a row whose 8-bit moments share their scales.
constexpr int kCodeBlock = 32;

// One parameter's blocks. multi_tensor/moments.cuh has the format.
struct CodeBlocks {
  uint64_t* scales;
  int64_t count, row_length;
  int64_t first;  // for a shard, the place of its first block in the whole tensor
};

// One entry in each for each parameter. Elements are paired by their place in memory.
struct AdamWTensors {
  std::vector<Span> weights, gradients;
  std::vector<Span> averages, average_squares;  // fp32, or a byte each if there are `blocks`
  // The rest of each master: for bf16 an int16 remainder, or an int8 one if there are `blocks`, and
  // an fp32 copy for fp16. An fp32 weight's is not read. The dtypes of integers are not read
  // either.
  std::vector<Span> rests;
  std::vector<Span> steps;         // one fp32 count each
  std::vector<CodeBlocks> blocks;  // empty for fp32 moments
};

struct AdamWRequest {
  double lr;
  const float* lr_on_device;  // optional, in place of `lr`
  double beta1, beta2;
  float eps;
  double weight_decay;
  GradientScaling scaling;
};

// One step. The gradients are only read.
void adamw(const AdamWTensors& tensors, const AdamWRequest& request, const Context& context);

// One entry in each for each 16-bit weight. Elements are paired by their place in memory.
struct MasterTensors {
  std::vector<Span> masters, weights;
};

// Where an fp32 master does not round to its weight, it becomes that weight.
void refresh_masters(const MasterTensors& tensors, const Context& context);

// Rounds each master into its weight.
void publish_masters(const MasterTensors& tensors, const Context& context);

}  // namespace fused_wgrad
