// Which problems the kernel takes, and how it cuts them.
#include <algorithm>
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
constexpr Width kWidths[] = {{192, 0.0086}, {128, 0.0061}};
constexpr double kMicrosecondsPerUnit = 0.5;
constexpr double kMicrosecondsToSplit = 3.0;
constexpr double kScratchBytesPerMicrosecond = 2e6;
// The card runs at its power limit, so SMs that idle in the last wave speed up the others.
constexpr double kIdleShareRegained = 0.3;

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

std::array<Tiling, 2> promising_tilings(const WgradProblem& problem, const Context& context) {
  const int clusters = std::max(context.usable_sms(problem.sm_margin) / kClusterBlocks, 1);
  const int most_parts = std::clamp<int64_t>(problem.tokens() / kLeastTokensInPart, 1, kMostParts);
  std::array<std::pair<double, Tiling>, 2> best;
  std::transform(std::begin(kWidths), std::end(kWidths), best.begin(), [&](const Width& width) {
    const int64_t tiles = ceil_div(problem.out_features(), kTileRows) *
                          ceil_div(problem.in_features(), width.columns);
    std::pair<double, Tiling> of_width{std::numeric_limits<double>::infinity(), {}};
    for (int parts = 1; parts <= most_parts; ++parts) {
      if (tiles % clusters * parts > kMostWavesOfParts * clusters) break;
      const double time = modelled_time(problem, width, parts, tiles, clusters);
      if (time < of_width.first) of_width = {time, {width.columns, parts}};
    }
    return of_width;
  });
  std::sort(best.begin(), best.end(), [](auto& a, auto& b) { return a.first < b.first; });
  return {best[0].second, best[1].second};
}

}  // namespace fused_wgrad::sm90
