// Our own GEMM for Hopper: bf16 or fp16 into fp32, with the norm and the bias gradient on the way.
#pragma once

#include <optional>

#include "../wgrad.h"

namespace fused_wgrad::sm90 {

struct Tiling {
  int columns;  // 128, 192 or 256
  int parts;    // along tokens, for the tiles that do not fill a wave
};

bool supports(const WgradProblem& problem, const Context& context);

// The tiling that a model of the kernel expects to be fastest.
Tiling choose_tiling(const WgradProblem& problem, const Context& context);

void run(const WgradProblem& problem, const WgradExtras& extras, Tiling tiling,
         const Context& context);

// Returns false, with nothing written, where the kernel cannot take the problem.
[[nodiscard]] bool run_grouped(const GroupedProblem& problem, const Context& context);

// For tests and benchmarks: makes choose_tiling return this.
void force_tiling(std::optional<Tiling> tiling);

}  // namespace fused_wgrad::sm90
