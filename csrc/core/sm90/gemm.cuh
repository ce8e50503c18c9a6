// The GEMM for Hopper: persistent, and specialised by warp.
//
// A cluster of two blocks computes a tile of 256 rows by 128 or 192 columns, each block 128 rows.
//   - One warp of the cluster, the scheduler, takes the next unit (schedule.h) and posts it to both
//     blocks.
//   - One thread of each block, the producer, keeps a ring of stages filled through TMA. Both
//     blocks need the same right operand, so each loads a part of it for the two.
//   - Two warpgroups of each block, the consumers, take the units in turns. While one has the
//     tensor cores, the other writes out its finished sums (epilogue.cuh).
// Shared memory holds the ring, and a few buffers for each consumer warp (layout.cuh).
//
// `Work` says what is multiplied: its Tile, its Units, where the operands' boxes are, its Epilogue,
// and any RowSums to take on the way. gradient.cuh and chunks.cuh have one each.
#pragma once

#include "layout.cuh"

namespace fused_wgrad::sm90 {

// A thread's registers at launch, and after the producer's warpgroup has given some up.
struct Registers {
  int at_launch, producer, consumer;
};

constexpr Registers kAllRegisters{168, 40, 232};
// A GEMM that runs beside transfers leaves room on each SM for one small block of theirs.
constexpr Registers kRegistersBesideGuest{160, 32, 224};
constexpr int kGuestThreads = 128, kGuestRegisters = 32, kGuestSharedBytes = 31 * 1024;

template <typename Work>
constexpr Registers kRegistersOf =
    Work::kRunsBesideTransfers ? kRegistersBesideGuest : kAllRegisters;

template <typename Work>
using SharedOf = typename Work::Tile::Shared;

template <typename Work>
__device__ void schedule_units(SharedOf<Work>& shared,
                               const typename Work::Parameters& parameters) {
  typename Work::Units units(parameters);
  for (int nth = 0;; ++nth) {
    const Unit unit = units.take(nth);
    if (lane_index() < kClusterBlocks) {
      const int slot = nth % kQueueSlots;
      send_to_block(lane_index(), unit, shared.queue[slot], shared.posted[slot]);
    }
    if (unit.columns == 0) return;
    // Taken any earlier, the next unit could wait here while another cluster has nothing to do.
    shared.wanted.wait(nth % 2);
  }
}

template <typename Work>
__device__ void produce(SharedOf<Work>& shared, const typename Work::Parameters& parameters,
                        int rank) {
  using Tile = typename Work::Tile;
  Ring<Tile::kStages> ring;
  for (int nth = 0;; ++nth) {
    const Unit unit = shared.wait_for_unit(nth);
    if (unit.columns == 0) break;
    if (Work::kRunsBesideTransfers) order_global_transfers();
    const int steps = Tile::steps_of(unit), right_boxes = unit.columns / kBoxFeatures;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring.advance()) {
      auto& stage = shared.stages[ring.stage()];
      Barrier& full = shared.full[ring.stage()];
      if (rank == 0 && step == max(steps - Tile::kStages, 0)) shared.wanted.arrive();
      shared.empty[ring.stage()].wait(ring.parity() ^ 1);
      full.arrive_expecting(sizeof(stage.left) + right_boxes * Tile::kBoxBytes);
      const int term = unit.terms.begin + step * Tile::kStepTerms;
#pragma unroll
      for (int box = 0; box < kHalves; ++box) {
        const int row = unit.row + rank * kBlockRows + box * kBoxFeatures;
        const Source source = Work::left(parameters, unit, term, row);
        tma_load(stage.left[box], *source.map, source.corner, full);
      }
#pragma unroll
      for (int box = 0; box < kWideColumns / kBoxFeatures; ++box) {
        if (box % kClusterBlocks != rank || box >= right_boxes) continue;
        const Source source = Work::right(parameters, unit, term, unit.column + box * kBoxFeatures);
        tma_load_for_both(stage.right[box], *source.map, source.corner, full);
      }
    }
  }
  let_next_kernel_start();
}

template <typename Work>
class Consumer {
  using Tile = typename Work::Tile;

 public:
  __device__ Consumer(SharedOf<Work>& shared, const typename Work::Parameters& parameters, int warp,
                      int rank)
      : shared_(shared),
        parameters_(parameters),
        consumer_(warp / kWarpgroupWarps),
        first_row_(rank * kBlockRows + warp % kWarpgroupWarps * kStripRows),
        epilogue_(shared, parameters, warp, first_row_) {}

  __device__ void run() {
    for (int nth = 0;; ++nth) {
      const Unit& unit = shared_.wait_for_unit(nth);
      const int columns = uniform(unit.columns), steps = uniform(Tile::steps_of(unit));
      if (columns == 0) break;
      if (nth % kConsumers != consumer_) {
        ring_.advance(steps);
      } else if (columns == kWideColumns) {
        take<kWideColumns>(unit, nth, steps);
      } else {
        take<kNarrowColumns>(unit, nth, steps);
      }
      __syncwarp();
    }
    epilogue_.finish();
  }

 private:
  template <int kColumns>
  __device__ void take(const Unit& unit, int nth, int steps) {
    epilogue_.begin(unit);
    typename Work::RowSums row_sums(parameters_, unit);
    float sums[kHalves][kStripRows * kColumns / gpu::kWarpSize] = {};
    pin(sums);
    // A barrier tells only two phases apart, so the ring must have caught up with this consumer.
    if (nth > 0) shared_.turn[consumer_].wait((nth - 1) / kConsumers % 2);

#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring_.advance()) {
      const auto& stage = shared_.stages[ring_.stage()];
      const uint64_t left = describe_operand(shared_address(stage.left), Tile::kBoxBytes);
      const uint64_t right = describe_operand(shared_address(stage.right), Tile::kBoxBytes);
      shared_.full[ring_.stage()].wait(ring_.parity());
      row_sums.take_turn(step, left, shared_.ones);
      mma_begin();
      multiply_step<Tile, Work::kType>(sums, left, right, next_terms(Tile::kRight));
      mma_commit();
      mma_wait_except<1>();
      if (step > 0) release_previous_stage();
    }
    if (lane_index() == 0) shared_.turn[1 - consumer_].arrive();
    mma_wait_except<0>();
    pin(sums);
    release_previous_stage();
    epilogue_.wait_for_earlier_parts(unit);
    row_sums.store(unit, first_row_);
    epilogue_.end(unit, sums);
  }

  // The stage is free for the next load only when both blocks have read it.
  __device__ void release_previous_stage() {
    shared_.empty[ring_.previous()].arrive_in_block_if(lane_index() < kClusterBlocks, lane_index());
  }

  SharedOf<Work>& shared_;
  const typename Work::Parameters& parameters_;
  const int consumer_, first_row_;
  typename Work::Epilogue epilogue_;
  Ring<Tile::kStages> ring_;
};

template <typename Work>
__global__ __cluster_dims__(kClusterBlocks, 1, 1)
    __maxnreg__(kRegistersOf<Work>.at_launch) void gemm(const __grid_constant__
                                                        typename Work::Parameters parameters) {
  extern __shared__ __align__(kSwizzleGroupBytes) char shared_bytes[];
  auto& shared = *reinterpret_cast<SharedOf<Work>*>(shared_bytes);
  const int rank = blockIdx.x % kClusterBlocks;
  const int warp = uniform(warp_index()) - kWarpgroupWarps;

  if (threadIdx.x == 0) {
    prefetch_map(parameters.left);
    prefetch_map(parameters.right);
    prefetch_map(parameters.output.map);
    shared.wanted.init(1);
    for (Barrier& full : shared.full) full.init(1);
    for (Barrier& empty : shared.empty) empty.init(kClusterBlocks * kWarpgroupWarps);
    for (Barrier& turn : shared.turn) turn.init(kWarpgroupWarps);
  }
  if (warp == -2 && lane_index() < kQueueSlots) shared.posted[lane_index()].init(1);
  if (warp >= 0 && lane_index() < Work::Tile::kBuffers) shared.fetched[warp][lane_index()].init(1);
  Work::RowSums::prepare(shared.ones);
  publish_barrier_inits();
  publish_shared_writes();
  sync_cluster();

  if (warp < 0) {
    give_up_registers<kRegistersOf<Work>.producer>();
    if (warp == -2 && rank == 0) schedule_units<Work>(shared, parameters);
    wait_for_previous_kernel();
    if (warp == -1 && is_elected()) produce<Work>(shared, parameters, rank);
  } else {
    claim_registers<kRegistersOf<Work>.consumer>();
    wait_for_previous_kernel();
    Consumer<Work>(shared, parameters, warp, rank).run();
  }
  // The other block may still arrive at this one's barriers.
  __syncwarp();
  sync_cluster();
}

}  // namespace fused_wgrad::sm90
