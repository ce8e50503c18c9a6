// Which problems the kernel takes, and how it cuts them.
#include <algorithm>
#include <cmath>
#include <map>
#include <tuple>

#include "schedule.h"
#include "sm90.h"
#include "tensor_map.h"

namespace fused_wgrad::sm90 {
namespace {

constexpr double kWideTime = 1.4;  // what a wide tile takes, in narrow ones
// Over longer ranges the clusters drift apart, and no longer share their operands in L2.
constexpr int kPassTokens = 4096;
constexpr int kLeastPieceTokens = 1024;

bool is_hopper(int device) {
  int major = 0;
  GPU_CHECK(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
  return major == 9;
}

// For a gradient of several waves: whole tiles, and a last wave in ever smaller pieces.
Tiling tapered(const WgradProblem& problem, int narrow_tiles, int pass_tokens, int clusters) {
  const int passes = std::max<int64_t>(problem.tokens() / pass_tokens, 1);
  const int64_t least_pieces = problem.tokens() / passes / kLeastPieceTokens;
  if (least_pieces >= 4) return {narrow_tiles, passes, clusters, 3};
  return {narrow_tiles, passes, clusters / 2, least_pieces >= 2 ? 2 : 1};
}

// For a small gradient: all tiles in the number of equal parts that ends soonest. Times are in what
// a token takes on a narrow tile.
std::pair<double, Tiling> evenly_split(const WgradProblem& problem, int narrow_tiles,
                                       int clusters) {
  constexpr double kEpilogue = 700, kChangeOfUnit = 150;
  const int64_t tiles = schedule_for(problem, {narrow_tiles}).tiles();
  const int least = ceil_div(problem.tokens(), 2 * kPassTokens);
  std::pair<double, Tiling> best{};
  for (int passes = least; passes < least + 8; ++passes) {
    const double part = static_cast<double>(problem.tokens()) / passes;
    const int64_t waves = ceil_div(tiles * passes, clusters);
    // A tile's parts are added one after another.
    const int64_t at_once = std::min<int64_t>(passes, ceil_div(clusters, tiles));
    const double time =
        std::max(waves * (part + kChangeOfUnit) + at_once * kEpilogue, part + passes * kEpilogue) *
        (narrow_tiles == kAllNarrow ? 1 : kWideTime);
    if (passes == least || time < best.first) best = {time, {narrow_tiles, passes}};
  }
  return best;
}

auto cuts_of(const Schedule& schedule) {
  const int tail_tiles = schedule.pieces > 1 ? schedule.tail_tiles : 0;
  return std::tuple(schedule.wide_tiles, schedule.passes, tail_tiles, schedule.pieces);
}

}  // namespace

bool can_multiply(const Matrix& left, const Matrix& right, const Matrix& output,
                  const Context& context) {
  // The output's rows are written in whole vectors.
  return left.dtype != DType::kFloat32 && can_map(left) && can_map(right) && can_map(output) &&
         output.columns * size_of(output.dtype) % kVectorBytes == 0 && is_hopper(context.device);
}

bool supports(const WgradProblem& problem, const Context& context) {
  return can_multiply(problem.grad_output, problem.input, problem.main_grad, context);
}

int usable_clusters(int sm_margin, const Context& context) {
  return std::max(context.usable_sms(sm_margin) / kClusterBlocks, 1);
}

Schedule whole_tiles(int64_t rows, int64_t columns, int64_t terms, int narrow_tiles) {
  // More tiles are narrow if that keeps the row from overhanging the output.
  columns = round_up(columns, kWideColumns - kNarrowColumns);
  const int most_narrow = ceil_div(columns, kNarrowColumns);
  int narrow = std::clamp(narrow_tiles, 0, most_narrow);
  while (narrow < most_narrow && (columns - narrow * kNarrowColumns) % kWideColumns != 0) ++narrow;

  Schedule schedule{};
  schedule.row_tiles = ceil_div(rows, kTileRows);
  schedule.wide_tiles = std::max<int64_t>(columns - narrow * kNarrowColumns, 0) / kWideColumns;
  schedule.column_tiles = schedule.wide_tiles + narrow;
  schedule.terms = terms;
  schedule.passes = schedule.pieces = 1;
  return schedule;
}

Schedule schedule_for(const WgradProblem& problem, Tiling tiling) {
  Schedule schedule = whole_tiles(problem.out_features(), problem.in_features(), problem.tokens(),
                                  tiling.narrow_tiles);
  // A 16-bit gradient would be rounded once for each part.
  if (problem.main_grad.dtype != DType::kFloat32) return schedule;
  const int most_parts = ceil_div(problem.tokens(), kSplitGrain);
  schedule.passes = std::clamp(tiling.passes, 1, most_parts);
  while (schedule.pieces < tiling.pieces && most_parts / schedule.passes >> schedule.pieces > 0) {
    ++schedule.pieces;
  }
  schedule.tail_tiles = std::clamp(tiling.tail_tiles, 0, schedule.tiles());
  return schedule;
}

int wide_chunks(const Schedule& wide, const Schedule& narrow, int chunks, int clusters) {
  // Each tile goes to the cluster that is free first. Few times are distinct, so they are counted.
  const auto time_with = [&](int wide_ones) {
    std::map<int, int> free_at{{0, clusters}};
    const auto take = [&](int tiles, int time) {
      while (tiles > 0) {
        const auto first = free_at.begin();
        const int taken = std::min(tiles, first->second);
        free_at[first->first + time] += taken;
        tiles -= taken;
        if ((first->second -= taken) == 0) free_at.erase(first);
      }
    };
    for (int chunk = 0; chunk < chunks; ++chunk) {
      const Schedule& it = chunk < wide_ones ? wide : narrow;
      take(it.row_tiles * it.wide_tiles, std::lround(10 * kWideTime));
      take(it.row_tiles * (it.column_tiles - it.wide_tiles), 10);
    }
    return free_at.rbegin()->first;
  };
  std::pair best{time_with(chunks), 0};
  for (int last = 1; last <= std::min(chunks, 2); ++last) {
    best = std::min(best, {time_with(chunks - last), last});
  }
  return chunks - best.second;
}

std::vector<Tiling> promising_tilings(const WgradProblem& problem, const Context& context) {
  const int clusters = usable_clusters(problem.sm_margin, context);
  const Schedule widest = schedule_for(problem, {});
  const double waves = static_cast<double>(widest.tiles()) / clusters;
  std::vector<Tiling> tilings;
  const auto offer = [&](Tiling tiling) {
    const auto is_same = [&](Tiling other) {
      return cuts_of(schedule_for(problem, other)) == cuts_of(schedule_for(problem, tiling));
    };
    if (std::none_of(tilings.begin(), tilings.end(), is_same)) tilings.push_back(tiling);
  };

  if (waves >= 3 || (waves > 1 && problem.tokens() >= kPassTokens)) {
    offer(tapered(problem, 0, kPassTokens, clusters));
    offer(tapered(problem, 0, 2 * kPassTokens, clusters));
    if (problem.tokens() <= kPassTokens) offer({});
  }
  if (waves < 3) {
    auto first = evenly_split(problem, 0, clusters);
    auto second = evenly_split(problem, kAllNarrow, clusters);
    if (second.first < first.first) std::swap(first, second);
    offer(first.second);
    offer(second.second);
  }
  if (waves > 1 && waves < 12) {
    // A few more narrow tiles sometimes fill the last wave.
    const int more_narrow = widest.column_tiles - widest.wide_tiles + 1;
    offer(tapered(problem, more_narrow, kPassTokens, clusters));
    if (problem.tokens() < kPassTokens) offer({more_narrow});
  }
  return tilings;
}

}  // namespace fused_wgrad::sm90
