// Queues the GEMM and the small kernels around it.
#include <algorithm>
#include <numeric>

#include "../bounds.h"
#include "finish.cuh"
#include "gradient.cuh"
#include "launch.cuh"
#include "plan_groups.cuh"
#include "sm90.h"
#include "tensor_map.h"

namespace fused_wgrad::sm90 {
namespace {

constexpr int kStepTokens = GradientTile::kStepTerms;

// No unit of a grouped call is longer than about a third of a cluster's share of the load.
constexpr int kPartsPerCluster = 6;
constexpr int kLeastPartTokens = 1024;

template <DType kType>
auto gemm_for(const WgradProblem& problem, const WgradExtras& extras) {
  if (problem.main_grad.dtype == kType) return launch_gemm<Gradient<kType, ElementOf<kType>>>;
  return extras.bias_grad ? launch_gemm<Gradient<kType, float, BiasSums<kType>>>
                          : launch_gemm<Gradient<kType, float>>;
}

Scratch allocate_floats(bool wanted, int64_t count, const Context& context) {
  return wanted ? context.allocate(count * sizeof(float)) : nullptr;
}

float* floats(const Scratch& scratch) { return static_cast<float*>(scratch.get()); }

// What dense and grouped calls have to say to run_schedule.
struct Load {
  int clusters, groups;
  bool is_dynamic, has_parts;
};

// `parameters` has its tensor maps and its schedule.
void run_schedule(const WgradProblem& problem, const WgradExtras& extras,
                  GradientParameters parameters, const Load& load, const Context& context) {
  const Schedule& schedule = parameters.schedule;
  const int strips = schedule.tiles() * kStripsPerTile;
  const int padded_rows = schedule.row_tiles * kTileRows;
  const int bias_slots = schedule.column_tiles;
  const int64_t all_strips = int64_t{load.groups} * strips;
  const Scratch squares = allocate_floats(extras.sq_norm, all_strips, context);
  const Scratch bias =
      allocate_floats(extras.bias_grad, int64_t{bias_slots} * padded_rows, context);

  Scratch counters;
  if (load.is_dynamic) {
    constexpr int kThreads = 512, kLine = 32;
    const int64_t count = kLine + (load.has_parts ? all_strips : 0);
    counters = context.allocate(count * sizeof(int));
    parameters.units_taken = static_cast<int*>(counters.get());
    parameters.output.parts_added = parameters.units_taken + kLine;
    launch(clear_counters, ceil_div(count, kThreads), kThreads, 0, context, parameters.units_taken,
           count);
  }
  parameters.output.rows = problem.out_features();
  parameters.output.columns = problem.in_features();
  parameters.output.overwrite = problem.overwrite;
  parameters.output.strip_squares = floats(squares);
  parameters.bias_parts = floats(bias);
  const auto gemm = problem.input.dtype == DType::kBFloat16
                        ? gemm_for<DType::kBFloat16>(problem, extras)
                        : gemm_for<DType::kFloat16>(problem, extras);
  gemm(parameters, load.clusters, context);

  if (squares) {
    const int threads = std::min<int64_t>(round_up(ceil_div(strips, 8), kWarpSize), 1024);
    launch(add_strip_squares, load.groups, threads, 0, context, floats(squares), strips,
           extras.sq_norm);
  }
  if (bias) {
    launch(add_bias_parts, padded_rows / kBlockRows, kBlockRows, 0, context, floats(bias),
           bias_slots, padded_rows, problem.out_features(), problem.overwrite, extras.bias_grad);
  }
}

// Separate gradients become slabs of one tensor map whose stride divides all their distances.
std::optional<Slabs> as_slabs(const GroupedProblem& problem, int* slab_of_group) {
  const auto address = [](const void* data) { return reinterpret_cast<int64_t>(data); };
  Matrix first = problem.layer.main_grad;
  first.data = *std::min_element(problem.main_grads.begin(), problem.main_grads.end(), std::less{});
  int64_t stride = int64_t{1} << 36, count = 1;  // TMA's strides end at 2^40 bytes
  for (void* data : problem.main_grads)
    stride = std::gcd(stride, address(data) - address(first.data));
  if (stride % kVectorBytes != 0) return std::nullopt;
  for (void* data : problem.main_grads) {
    const int64_t slab = (address(data) - address(first.data)) / stride;
    if (slab >= std::numeric_limits<int>::max()) return std::nullopt;
    *slab_of_group++ = slab;
    count = std::max(count, slab + 1);
  }
  return Slabs{first, stride / size_of(first.dtype), count};
}

}  // namespace

void run(const WgradProblem& problem, const WgradExtras& extras, Tiling tiling,
         const Context& context) {
  const Schedule schedule = schedule_for(problem, tiling);
  const GradientParameters parameters{map_matrix(problem.grad_output, kStepTokens),
                                      map_matrix(problem.input, kStepTokens),
                                      {map_matrix(problem.main_grad, kStripRows)},
                                      schedule};
  const int clusters = std::min(usable_clusters(problem.sm_margin, context), schedule.units());
  // A part that was promised to a cluster with no SMs to start on would be waited for for ever.
  const bool has_parts = schedule.units() > schedule.tiles();
  run_schedule(problem, extras, parameters,
               {clusters, 1, has_parts || schedule.units() > clusters, has_parts}, context);
}

bool run_grouped(const GroupedProblem& problem, const Context& context) {
  const WgradProblem& layer = problem.layer;
  const int groups = problem.main_grads.size();
  if (groups > GroupPlan::kMostGroups || !supports(layer, context) ||
      layer.main_grad.dtype != DType::kFloat32) {
    return false;
  }
  GroupParameters parameters{};
  const std::optional<Slabs> main_grad = as_slabs(problem, parameters.slabs);
  if (!main_grad) return false;

  Schedule schedule = schedule_for(layer, {});
  const int clusters = usable_clusters(layer.sm_margin, context);
  const int64_t tokens = layer.tokens();
  const int64_t part_tokens =
      std::max<int64_t>({ceil_div(tokens * schedule.tiles(), kPartsPerCluster * clusters),
                         ceil_div(tokens, GroupPlan::kMostParts), kLeastPartTokens});

  const Scratch uploaded =
      problem.ends_on_host
          ? bounds_from_host(static_cast<const int64_t*>(problem.ends), groups, tokens, context)
          : nullptr;
  parameters.ends = uploaded ? uploaded.get() : problem.ends;
  parameters.ends_are_int64 = problem.ends_are_int64;
  parameters.groups = groups;
  parameters.tokens = tokens;
  parameters.part_tokens = std::min(part_tokens, tokens + kLeastPartTokens);
  parameters.visit_empty = layer.overwrite || problem.sq_norms != nullptr;
  const Scratch plan = context.allocate(sizeof(GroupPlan));
  launch(plan_groups, 1, groups, 0, context, parameters, static_cast<GroupPlan*>(plan.get()));

  schedule.groups = static_cast<const GroupPlan*>(plan.get());
  const GradientParameters gemm{map_token_windows(layer.grad_output, kStepTokens),
                                map_token_windows(layer.input, kStepTokens),
                                {map_slabs(*main_grad, kStripRows)},
                                schedule};
  run_schedule(layer, {nullptr, problem.sq_norms}, gemm,
               {clusters, groups, true, tokens >= 2 * part_tokens}, context);
  return true;
}

}  // namespace fused_wgrad::sm90
