// Our own GEMM for Hopper: bf16 or fp16 into fp32, with the norm and the bias gradient on the way.
#pragma once

#include <array>
#include <optional>

#include "../wgrad.h"

namespace fused_wgrad::sm90 {

struct Tiling {
  int columns;  // 128 or 192
  int parts;    // along tokens, for the tiles that do not fill a wave
};

bool supports(const WgradProblem& problem, const Context& context);

// The best tiling of each width by a model of the kernel, the most promising first.
std::array<Tiling, 2> promising_tilings(const WgradProblem& problem, const Context& context);

// The tiling to run, or nothing where `auto` does better with cuBLASLt.
std::optional<Tiling> choose(const WgradProblem& problem, const WgradExtras& extras,
                             Backend backend, const Context& context);

void run(const WgradProblem& problem, const WgradExtras& extras, Tiling tiling,
         const Context& context);

// Returns false, with nothing written, where the kernel cannot take the problem.
[[nodiscard]] bool run_grouped(const GroupedProblem& problem, const Context& context);

// For tests and benchmarks: makes `choose` return this.
void force_tiling(std::optional<Tiling> tiling);

}  // namespace fused_wgrad::sm90
