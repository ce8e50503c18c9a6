// Which problems the kernel takes, and how it cuts them.
#include <algorithm>
#include <atomic>
#include <limits>

#include "schedule.h"
#include "sm90.h"

namespace fused_wgrad::sm90 {
namespace {

// Coordinates and tile indices are ints in the kernel.
constexpr int64_t kLargestSide = int64_t{1} << 30;
constexpr int64_t kLargestRowBytes = int64_t{1} << 39;

constexpr int kMostParts = 32;
constexpr int kLeastTokensInPart = 256;
constexpr int kMostWavesOfParts = 3;  // bounds the scratch

struct Width {
  int columns;
  double microseconds_per_token;  // of one tile, on a busy H100
};
constexpr Width kWidths[] = {{256, 0.0115}, {192, 0.0090}, {128, 0.0068}};
constexpr double kMicrosecondsPerUnit = 0.5;
constexpr double kMicrosecondsToSplit = 3.0;
constexpr double kScratchBytesPerMicrosecond = 2e6;
// The card runs at its power limit, so SMs that idle in the last wave speed up the others.
constexpr double kIdleShareRegained = 0.3;

std::atomic<Tiling> forced{Tiling{0, 0}};

double modelled_time(const WgradProblem& problem, const Width& width, int parts, int64_t tiles,
                     int clusters) {
  const int64_t tail = tiles % clusters;
  const double whole = problem.tokens() * width.microseconds_per_token + kMicrosecondsPerUnit;
  const double part =
      problem.tokens() * width.microseconds_per_token / parts + kMicrosecondsPerUnit;
  const double waves = ceil_div(tail * parts, clusters);
  const double idle = waves - static_cast<double>(tail * parts) / clusters;
  double time = tiles / clusters * whole + (waves - kIdleShareRegained * idle) * part;
  if (parts > 1) {
    const double scratch_bytes = tail * parts * kTileRows * width.columns * sizeof(float);
    time += kMicrosecondsToSplit + scratch_bytes / kScratchBytesPerMicrosecond;
  }
  return time;
}

bool is_hopper(int device) {
  int major = 0;
  GPU_CHECK(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
  return major == 9;
}

bool fits_tma(const Matrix& matrix) {
  return matrix.has_aligned_rows() && std::max(matrix.rows, matrix.columns) <= kLargestSide &&
         matrix.row_stride * size_of(matrix.dtype) <= kLargestRowBytes;
}

}  // namespace

bool supports(const WgradProblem& problem, const Context& context) {
  // Rows of main_grad are written in whole vectors.
  return problem.input.dtype != DType::kFloat32 && problem.main_grad.dtype == DType::kFloat32 &&
         fits_tma(problem.input) && fits_tma(problem.grad_output) && fits_tma(problem.main_grad) &&
         problem.in_features() * sizeof(float) % kVectorBytes == 0 && is_hopper(context.device);
}

Tiling choose_tiling(const WgradProblem& problem, const Context& context) {
  Tiling best = forced;
  if (best.columns != 0) {
    best.parts = std::min<int64_t>(best.parts, ceil_div(problem.tokens(), kSplitGrain));
    return best;
  }
  const int clusters = std::max(context.usable_sms(problem.sm_margin) / kClusterBlocks, 1);
  const int most_parts = std::clamp<int64_t>(problem.tokens() / kLeastTokensInPart, 1, kMostParts);
  double best_time = std::numeric_limits<double>::infinity();
  for (const Width& width : kWidths) {
    const int64_t tiles = ceil_div(problem.out_features(), kTileRows) *
                          ceil_div(problem.in_features(), width.columns);
    for (int parts = 1; parts <= most_parts; ++parts) {
      if (tiles % clusters * parts > kMostWavesOfParts * clusters) break;
      const double time = modelled_time(problem, width, parts, tiles, clusters);
      if (time < best_time) {
        best_time = time;
        best = {width.columns, parts};
      }
    }
  }
  return best;
}

void force_tiling(std::optional<Tiling> tiling) { forced = tiling.value_or(Tiling{0, 0}); }

}  // namespace fused_wgrad::sm90
