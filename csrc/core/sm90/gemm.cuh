// The weight-gradient GEMM for Hopper: persistent, and specialised by warp.
//
// A cluster of two blocks computes a tile of 256 output features by 128 to 256 input features, each
// block 128 of its rows. In a block:
//   - one thread of warpgroup 0, the producer, walks the schedule and keeps a ring of stages filled
//     through TMA. Both blocks need the same `input`, so each loads half of it for the two;
//   - warpgroups 1 and 2, the consumers, each multiply 64 rows, and hand finished tiles to the
//     epilogue (epilogue.cuh).
// Shared memory holds the ring, and a few buffers for each consumer warp (layout.cuh). The operands
// are read as they lie, a row for each token: the tensor cores transpose them.
#pragma once

#include <type_traits>

#include "bias_sums.cuh"
#include "epilogue.cuh"
#include "layout.cuh"

namespace fused_wgrad::sm90 {

constexpr int kProducerRegisters = 40;
constexpr int kConsumerRegisters = 232;

template <typename Tile, bool kWithBias>
__device__ Assignment assignment_for(const Unit& unit, const Schedule& schedule, int rank) {
  const bool is_split = unit.scratch_slab != kNotSplit;
  const int row = unit.corner.row + rank * kBlockRows;
  Assignment assignment{};
  assignment.corner = is_split ? Corner{0, rank * kBlockRows, unit.scratch_slab}
                               : Corner{unit.corner.column, row, unit.slab};
  assignment.tile = is_split ? kInScratch : unit.tile;
  assignment.has_tokens = unit.tokens.end > unit.tokens.begin;
  // An empty group takes one step, of zeros.
  const int tokens = max(unit.tokens.end - unit.tokens.begin, 1);
  assignment.steps = (tokens + Tile::kStepTokens - 1) / Tile::kStepTokens;
  if constexpr (kWithBias) {
    // The tiles of a row take the steps in turns, so that all are slowed alike and very little.
    const int turns = schedule.column_tiles, turn = unit.corner.column / Tile::kColumns;
    const int steps_before = unit.tokens.begin / Tile::kStepTokens;
    assignment.first_bias_step = (turn + turns - steps_before % turns) % turns;
    const int slot = turn * schedule.parts + unit.part;
    assignment.bias_place = {slot * schedule.row_tiles * kTileRows + row,
                             is_split ? 1 : schedule.parts};
  }
  return assignment;
}

template <typename Tile, bool kWithBias>
__device__ void produce(typename Tile::Shared& shared, const GemmParameters& parameters, int rank) {
  const Schedule& schedule = parameters.schedule;
  const int units = schedule.units();
  Ring<Tile::kStages> ring;
  for (int index = blockIdx.x / kClusterBlocks; index < units;
       index += gridDim.x / kClusterBlocks) {
    const Unit unit = schedule.unit(index);
    const Assignment assignment = assignment_for<Tile, kWithBias>(unit, schedule, rank);
    shared.empty[ring.stage].wait(ring.parity ^ 1);
    shared.assignments[ring.stage] = assignment;

    for (int step = 0; step < assignment.steps; ++step, ring.advance()) {
      auto& stage = shared.stages[ring.stage];
      Barrier& full = shared.full[ring.stage];
      shared.empty[ring.stage].wait(ring.parity ^ 1);
      full.arrive_expecting(sizeof(stage));
      // A short last step starts at a negative row, which TMA fills with zeros (tensor_map.h).
      const int token = unit.tokens.begin + step * Tile::kStepTokens;
      const int row = min(unit.tokens.end - token - Tile::kStepTokens, 0);
#pragma unroll
      for (int box = 0; box < kBlockRows / kBoxFeatures; ++box) {
        const int feature = unit.corner.row + rank * kBlockRows + box * kBoxFeatures;
        tma_load(stage.grad_output[box], parameters.grad_output, {feature, row, token}, full);
      }
#pragma unroll
      for (int box = 0; box < Tile::kColumns / kBoxFeatures; ++box) {
        if (box % kClusterBlocks != rank) continue;
        const int feature = unit.corner.column + box * kBoxFeatures;
        tma_load_for_both(stage.input[box], parameters.input, {feature, row, token}, full);
      }
    }
  }
  shared.empty[ring.stage].wait(ring.parity ^ 1);
  shared.assignments[ring.stage].steps = 0;
  shared.full[ring.stage].arrive_expecting(0);
  let_next_kernel_start();
}

template <typename Tile, DType kType, bool kWithBias>
__device__ void consume(typename Tile::Shared& shared, const GemmParameters& parameters, int warp,
                        int rank) {
  const int warpgroup = warp * kStripRows / kMmaRows;
  Epilogue<Tile> epilogue(shared, parameters, warp, rank);
  Ring<Tile::kStages> ring;
  // The stage is free for the next load only when both blocks have read it.
  const auto release_previous_stage = [&] {
    shared.empty[ring.previous()].arrive_in_block_if(lane_index() < kClusterBlocks, lane_index());
  };

  while (true) {
    shared.full[ring.stage].wait(ring.parity);
    const Assignment assignment = shared.assignments[ring.stage];
    const int steps = uniform(assignment.steps);
    if (steps <= 0) break;
    epilogue.begin_tile(assignment);
    std::conditional_t<kWithBias, BiasSums<Tile, kType>, NoBias> bias(shared, assignment, warp);
    float sums[Tile::kSlices * kSliceValues] = {};
    pin(sums);

#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const auto& stage = shared.stages[ring.stage];
      const uint64_t left =
          describe_operand(shared_address(stage.grad_output[warpgroup]), Tile::kBoxBytes);
      const uint64_t right = describe_operand(shared_address(stage.input), Tile::kBoxBytes);
      shared.full[ring.stage].wait(ring.parity);
      bias.take_turn(step, left, parameters.schedule);
      mma_begin();
#pragma unroll
      for (int i = 0; i < Tile::kMmasPerStep; ++i) {
        mma<kType>(sums, left + i * kNextTokens, right + i * kNextTokens);
      }
      mma_commit();
      mma_wait_except<1>();
      if (step > 0) release_previous_stage();
      ring.advance();
      epilogue.do_chores(step, steps);
    }
    mma_wait_except<0>();
    pin(sums);
    release_previous_stage();
    bias.store(parameters);
    epilogue.end_tile(sums);
  }
  epilogue.finish();
}

template <typename Tile, DType kType, bool kWithBias>
__global__ __cluster_dims__(kClusterBlocks, 1, 1)
    __launch_bounds__(kBlockThreads,
                      1) void wgrad_gemm(const __grid_constant__ GemmParameters parameters) {
  extern __shared__ __align__(kSwizzleGroupBytes) char shared_bytes[];
  auto& shared = *reinterpret_cast<typename Tile::Shared*>(shared_bytes);
  const int rank = blockIdx.x % kClusterBlocks;
  const int warp = uniform(warp_index()) - kWarpgroupThreads / kWarpSize;

  if (threadIdx.x == 0) {
    prefetch_map(parameters.grad_output);
    prefetch_map(parameters.input);
    prefetch_map(parameters.main_grad);
    for (Barrier& full : shared.full) full.init(1);
    for (Barrier& empty : shared.empty) empty.init(kClusterBlocks * kConsumerWarps);
  }
  if (warp >= 0 && lane_index() < Tile::kBuffers) shared.fetched[warp][lane_index()].init(1);
  if (kWithBias && threadIdx.x < sizeof(shared.ones) / sizeof(uint16_t)) {
    shared.ones[threadIdx.x] = kType == DType::kBFloat16 ? 0x3f80 : 0x3c00;
  }
  publish_barrier_inits();
  publish_shared_writes();
  sync_cluster();
  wait_for_previous_kernel();

  if (warp < 0) {
    give_up_registers<kProducerRegisters>();
    if (warp == -1 && is_elected()) produce<Tile, kWithBias>(shared, parameters, rank);
  } else {
    claim_registers<kConsumerRegisters>();
    consume<Tile, kType, kWithBias>(shared, parameters, warp, rank);
  }
  // The other block may still arrive at this one's barriers.
  __syncwarp();
  sync_cluster();
}

}  // namespace fused_wgrad::sm90
