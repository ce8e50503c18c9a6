// Queues the GEMM and the small kernels around it.
#include <algorithm>
#include <numeric>

#include "../bounds.h"
#include "finish.cuh"
#include "gemm.cuh"
#include "plan_groups.cuh"
#include "sm90.h"
#include "tensor_map.h"

namespace fused_wgrad::sm90 {
namespace {

// No unit of a grouped call is longer than about a third of a cluster's share of the work.
constexpr int kPartsPerCluster = 6;
constexpr int kLeastPartTokens = 1024;

// Lets the kernel start before the previous one ends. See wait_for_previous_kernel().
template <typename... Parameters, typename... Arguments>
void launch(void (*kernel)(Parameters...), int64_t blocks, int threads, size_t shared_bytes,
            const Context& context, const Arguments&... arguments) {
  cudaLaunchAttribute overlap{cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{dim3(blocks),   dim3(threads), shared_bytes,
                                  context.stream, &overlap,      1};
  GPU_CHECK(cudaLaunchKernelEx(&config, kernel, arguments...));
}

template <typename Tile>
void launch_gemm(const WgradProblem& problem, GemmParameters& parameters, int clusters,
                 const Context& context) {
  parameters.input = map_token_windows(problem.input, Tile::kStepTokens);
  parameters.grad_output = map_token_windows(problem.grad_output, Tile::kStepTokens);
  const bool bias = parameters.bias_parts != nullptr;
  const auto kernel = problem.input.dtype == DType::kBFloat16
                          ? (bias ? wgrad_gemm<Tile, DType::kBFloat16, true>
                                  : wgrad_gemm<Tile, DType::kBFloat16, false>)
                          : (bias ? wgrad_gemm<Tile, DType::kFloat16, true>
                                  : wgrad_gemm<Tile, DType::kFloat16, false>);
  constexpr size_t kSharedBytes = sizeof(typename Tile::Shared);
  static_assert(kSharedBytes <= 227 * 1024);
  GPU_CHECK(
      cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
  launch(kernel, clusters * kClusterBlocks, kBlockThreads, kSharedBytes, context, parameters);
}

Scratch allocate_floats(bool wanted, int64_t count, const Context& context) {
  return wanted ? context.allocate(count * sizeof(float)) : nullptr;
}

float* floats(const Scratch& scratch) { return static_cast<float*>(scratch.get()); }

// What dense and grouped calls have to say to run_schedule. Counts are upper limits.
struct Work {
  Schedule schedule;
  Slabs main_grad;
  int clusters, groups;
  int64_t split_tiles, scratch_slabs;
};

void run_schedule(const WgradProblem& problem, const WgradExtras& extras, const Work& work,
                  const Context& context) {
  const Schedule& schedule = work.schedule;
  const int columns = schedule.tile_columns, strips = schedule.tiles() * kStripsPerTile;
  const int padded_rows = schedule.row_tiles * kTileRows;
  const int bias_slots = schedule.column_tiles * schedule.parts;
  const int64_t slab_size = kTileRows * columns;
  const Scratch split = allocate_floats(work.split_tiles, work.scratch_slabs * slab_size, context);
  const Scratch squares = allocate_floats(extras.sq_norm, int64_t{work.groups} * strips, context);
  const Scratch bias =
      allocate_floats(extras.bias_grad, int64_t{bias_slots} * padded_rows, context);

  GemmParameters parameters{};
  parameters.main_grad = map_slabs(work.main_grad, kStripRows);
  if (split) {
    const Matrix first{split.get(), DType::kFloat32, kTileRows, columns, columns, 1};
    parameters.split_scratch = map_slabs({first, slab_size, work.scratch_slabs}, kStripRows);
  }
  parameters.schedule = schedule;
  parameters.overwrite = problem.overwrite;
  parameters.strip_squares = floats(squares);
  parameters.bias_parts = floats(bias);
  const auto gemm = columns == WideTile::kColumns ? launch_gemm<WideTile> : launch_gemm<NarrowTile>;
  gemm(problem, parameters, work.clusters, context);

  if (split) {
    launch(add_split_tiles, work.split_tiles * kStripsPerTile,
           kStripRows * columns / kFloatsPerVector, 0, context, schedule, floats(split),
           work.main_grad, problem.overwrite, floats(squares));
  }
  if (squares) {
    const int threads = std::min<int64_t>(round_up(ceil_div(strips, 8), kWarpSize), 1024);
    launch(add_strip_squares, work.groups, threads, 0, context, floats(squares), strips,
           extras.sq_norm);
  }
  if (bias) {
    launch(add_bias_parts, padded_rows / kBlockRows, kBlockRows, 0, context, floats(bias),
           bias_slots, padded_rows, problem.out_features(), problem.overwrite, extras.bias_grad);
  }
}

Schedule unsplit_schedule(const WgradProblem& problem, int columns) {
  Schedule schedule{};
  schedule.row_tiles = ceil_div(problem.out_features(), kTileRows);
  schedule.column_tiles = ceil_div(problem.in_features(), columns);
  schedule.tile_columns = columns;
  schedule.tokens = problem.tokens();
  schedule.whole_tiles = schedule.tiles();
  schedule.parts = 1;
  return schedule;
}

int usable_clusters(const WgradProblem& problem, const Context& context) {
  return std::max(context.usable_sms(problem.sm_margin) / kClusterBlocks, 1);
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
  const int clusters = usable_clusters(problem, context);
  Schedule schedule = unsplit_schedule(problem, tiling.columns);
  // The tiling may have been chosen for more tokens.
  schedule.parts = std::min<int64_t>(tiling.parts, ceil_div(problem.tokens(), kSplitGrain));
  if (schedule.parts > 1) schedule.whole_tiles -= schedule.tiles() % clusters;
  const Slabs main_grad{problem.main_grad, problem.main_grad.row_stride, 1};
  const int tail = schedule.tail_tiles();
  run_schedule(
      problem, extras,
      {schedule, main_grad, std::min(clusters, schedule.units()), 1, tail, tail * schedule.parts},
      context);
}

bool run_grouped(const GroupedProblem& problem, const Context& context) {
  const WgradProblem& layer = problem.layer;
  const int groups = problem.main_grads.size();
  if (groups > GroupPlan::kMostGroups || !supports(layer, context)) return false;
  GroupParameters parameters{};
  const std::optional<Slabs> main_grad = as_slabs(problem, parameters.slabs);
  if (!main_grad) return false;

  // The wide tile, unless it wastes much on a ragged edge.
  const auto padded = [&](int columns) { return round_up(layer.in_features(), columns); };
  const bool is_wide = padded(WideTile::kColumns) * 32 <= padded(NarrowTile::kColumns) * 33;
  const int columns = is_wide ? WideTile::kColumns : NarrowTile::kColumns;
  Schedule schedule = unsplit_schedule(layer, columns);
  const int clusters = usable_clusters(layer, context);
  const int64_t tokens = layer.tokens();
  const int64_t part_tokens =
      std::max<int64_t>({ceil_div(tokens * schedule.tiles(), kPartsPerCluster * clusters),
                         ceil_div(tokens, GroupPlan::kMostParts), kLeastPartTokens});
  const int64_t most_parts = tokens / part_tokens;
  const int64_t most_splits = std::min<int64_t>(most_parts / 2, groups);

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
  run_schedule(layer, {nullptr, problem.sq_norms},
               {schedule, *main_grad, clusters, groups, most_splits * schedule.tiles(),
                most_parts * schedule.tiles()},
               context);
  return true;
}

}  // namespace fused_wgrad::sm90
