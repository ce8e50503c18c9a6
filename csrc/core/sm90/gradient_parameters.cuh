// What the kernel is told of a weight gradient.
#pragma once

#include "epilogue.cuh"

namespace fused_wgrad::sm90 {

// Short stages, so that most of the ring is being filled at any time.
using GradientTile = TileOf<32, Lies::kRowForEachTerm, Lies::kRowForEachTerm, 4>;

struct GradientParameters {
  CUtensorMap left, right;  // grad_output and input
  Output output;            // main_grad
  Schedule schedule;
  int* units_taken;   // zero at first; null where each cluster has one unit
  float* bias_parts;  // optional: [column tile][row]
};

}  // namespace fused_wgrad::sm90
