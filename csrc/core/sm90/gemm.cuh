// The weight-gradient GEMM for Hopper: persistent, and specialised by warp.
//
// A cluster of two blocks computes a tile of 256 output features by 128 or 192 input features, each
// block 128 of its rows. In a block:
//   - one thread of warpgroup 0, the producer, walks the schedule and keeps a ring of stages filled
//     through TMA. Both blocks need the same `input`, so each loads a part of it for the two;
//   - warpgroups 1 and 2, the consumers, take the tiles in turns. While one has the tensor cores,
//     the other adds its finished tile to main_grad (epilogue.cuh).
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

// An empty group takes one step, of zeros.
template <typename Tile>
__device__ int steps_of(const Unit& unit) {
  return (max(unit.tokens.end - unit.tokens.begin, 1) + Tile::kStepTokens - 1) / Tile::kStepTokens;
}

template <typename Tile>
__device__ void produce(typename Tile::Shared& shared, const GemmParameters& parameters, int rank) {
  const Schedule& schedule = parameters.schedule;
  const int units = schedule.units(), clusters = gridDim.x / kClusterBlocks;
  Ring<Tile::kStages> ring;
  for (int index = blockIdx.x / kClusterBlocks; index < units; index += clusters) {
    const Unit unit = schedule.unit(index);
    const int steps = steps_of<Tile>(unit);
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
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
  let_next_kernel_start();
}

template <typename Tile, DType kType, bool kWithBias>
__device__ void consume(typename Tile::Shared& shared, const GemmParameters& parameters, int warp,
                        int rank) {
  const Schedule& schedule = parameters.schedule;
  const int units = schedule.units(), clusters = gridDim.x / kClusterBlocks;
  const int consumer = warp / kWarpgroupWarps;
  const int first_row = rank * kBlockRows + warp % kWarpgroupWarps * kStripRows;
  Epilogue<Tile> epilogue(shared, parameters, warp, first_row);
  Ring<Tile::kStages> ring;
  // The stage is free for the next load only when both blocks have read it.
  const auto release_previous_stage = [&] {
    shared.empty[ring.previous()].arrive_in_block_if(lane_index() < kClusterBlocks, lane_index());
  };

  for (int nth = 0, index = blockIdx.x / kClusterBlocks; index < units; ++nth, index += clusters) {
    const Unit unit = schedule.unit(index);
    const int steps = uniform(steps_of<Tile>(unit));
    if (nth % kConsumers != consumer) {
      ring.skip(steps);
      continue;
    }
    epilogue.begin_tile(unit);
    std::conditional_t<kWithBias, BiasSums<Tile, kType>, NoBias> bias(parameters, unit, first_row);
    typename Tile::Sums sums = {};
    pin(sums);
    // A barrier tells only two phases apart, so the ring must have caught up with this consumer.
    if (nth > 0) shared.turn[consumer].wait((nth - 1) / kConsumers % 2);

#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      const auto& stage = shared.stages[ring.stage];
      const uint64_t left = describe_operand(shared_address(stage.grad_output), Tile::kBoxBytes);
      const uint64_t right = describe_operand(shared_address(stage.input), Tile::kBoxBytes);
      shared.full[ring.stage].wait(ring.parity);
      bias.take_turn(step, left, shared.ones);
      mma_begin();
      multiply_step<Tile, kType>(sums, left, right, kNextTokens);
      mma_commit();
      mma_wait_except<1>();
      if (step > 0) release_previous_stage();
    }
    if (lane_index() == 0) shared.turn[1 - consumer].arrive();
    if (index + kConsumers * clusters >= units) epilogue.hurry();
    mma_wait_except<0>();
    pin(sums);
    release_previous_stage();
    bias.store();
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
  const int warp = uniform(warp_index()) - kWarpgroupWarps;

  if (threadIdx.x == 0) {
    prefetch_map(parameters.grad_output);
    prefetch_map(parameters.input);
    prefetch_map(parameters.main_grad);
    for (Barrier& full : shared.full) full.init(1);
    for (Barrier& empty : shared.empty) empty.init(kClusterBlocks * kWarpgroupWarps);
    for (Barrier& turn : shared.turn) turn.init(kWarpgroupWarps);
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
    if (warp == -1 && is_elected()) produce<Tile>(shared, parameters, rank);
  } else {
    claim_registers<kConsumerRegisters>();
    consume<Tile, kType, kWithBias>(shared, parameters, warp, rank);
  }
  // The other block may still arrive at this one's barriers.
  __syncwarp();
  sync_cluster();
}

}  // namespace fused_wgrad::sm90
