// Norms and scaling of many tensors at once. Tensors may differ in dtype, start at any element and
// be empty. Results do not depend on the order in which threads run.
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

}  // namespace fused_wgrad
