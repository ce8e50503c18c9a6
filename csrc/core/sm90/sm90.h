// Our own GEMM for Hopper: bf16 or fp16 operands, with the norm and the bias gradient on the way.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "../wgrad.h"
#include "schedule.h"

namespace fused_wgrad::sm90 {

constexpr int kAllNarrow = 1 << 30;

// How a layer is cut into units. Any values will do for any layer: they are clamped to fit.
struct Tiling {
  int narrow_tiles = 0;                        // at least, in each row of tiles
  int passes = 1, tail_tiles = 0, pieces = 1;  // as in Schedule
};

// Whether the kernel can read and write these matrices, as they are stored.
bool can_multiply(const Matrix& left, const Matrix& right, const Matrix& output,
                  const Context& context);

bool supports(const WgradProblem& problem, const Context& context);

// Whether run() may be given extras.
inline bool has_extras(const WgradProblem& problem) {
  return problem.main_grad.dtype == DType::kFloat32;
}

int usable_clusters(int sm_margin, const Context& context);

Schedule whole_tiles(int64_t rows, int64_t columns, int64_t terms, int narrow_tiles = 0);

Schedule schedule_for(const WgradProblem& problem, Tiling tiling);

// A 16-bit tile cannot be cut along its terms, so narrow tiles fill the last wave of a product in
// chunks. This is how many chunks come before those.
int wide_chunks(const Schedule& wide, const Schedule& narrow, int chunks, int clusters);

// The few tilings that are worth a race, the most promising first.
std::vector<Tiling> promising_tilings(const WgradProblem& problem, const Context& context);

// Runs a problem by other means. Returns false, with nothing written, if it cannot.
using Rival = std::function<bool(const WgradProblem&)>;

// Whether either kernel ends before the host can launch another. Ours takes less time to launch.
bool is_host_bound(const WgradProblem& problem, const Context& context);

// Whether the library is sure to win. This takes the host far less time than `choose`.
bool is_too_short(const WgradProblem& problem);

struct Choice {
  Tiling tiling;
  bool beats_rival;
};

Choice choose(const WgradProblem& problem, const WgradExtras& extras, const Rival& rival,
              const Context& context);

void run(const WgradProblem& problem, const WgradExtras& extras, Tiling tiling,
         const Context& context);

// Returns false, with nothing written, where the kernel cannot take the problem.
[[nodiscard]] bool run_grouped(const GroupedProblem& problem, const Context& context);

}  // namespace fused_wgrad::sm90
