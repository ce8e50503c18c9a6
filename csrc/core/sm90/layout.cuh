// The GEMM kernel's tile, and the shared-memory map that follows from it.
#pragma once

#include "ptx.cuh"
#include "schedule.h"
#include "wgmma.cuh"

namespace fused_wgrad::sm90 {

constexpr int kWarpgroupWarps = 4;
constexpr int kConsumers = 2;  // warpgroups
constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
constexpr int kBlockThreads = (kWarpgroupWarps + kConsumerWarps) * gpu::kWarpSize;

constexpr int kHalves = kBlockRows / kMmaRows;   // of a block's rows, an instruction each
constexpr int kBoxFeatures = kSwizzleBytes / 2;  // rows or columns of the tile in an operand's box
constexpr int kRingTerms = 256;
constexpr int kSliceBytes = kStripRows * kSwizzleBytes;
constexpr int kQueueSlots = 16;

// Each block loads part of every stage for both, which keeps them in step.
static_assert(kNarrowColumns / kBoxFeatures >= kClusterBlocks);

template <int kStepTerms_, Lies kLeft_, Lies kRight_, int kBuffers_>
struct TileOf {
  static constexpr int kStepTerms = kStepTerms_;
  static constexpr Lies kLeft = kLeft_, kRight = kRight_;
  static constexpr int kBuffers = kBuffers_;  // for slices, in each consumer warp
  static constexpr int kStages = kRingTerms / kStepTerms;
  static constexpr int kBoxBytes = kStepTerms * kSwizzleBytes;

  // A box's rows are as long as the swizzle.
  static_assert(kStepTerms == kBoxFeatures ||
                (kLeft == Lies::kRowForEachTerm && kRight == Lies::kRowForEachTerm));
  // A unit takes a stage or more, so the ring keeps the scheduler from getting this far ahead of
  // any reader in either block, and a slot needs no barrier to say that it is free.
  static_assert(kQueueSlots >= 2 * kStages);

  struct Stage {
    char left[kHalves][kBoxBytes];
    char right[kWideColumns / kBoxFeatures][kBoxBytes];
  };

  struct alignas(kSwizzleGroupBytes) Shared {
    Stage stages[kStages];
    char buffers[kConsumerWarps][kBuffers][kSliceBytes];
    uint16_t ones[kMmaTerms * 8];
    Unit queue[kQueueSlots];
    Barrier posted[kQueueSlots];
    Barrier wanted;  // the producer is near its unit's end
    Barrier full[kStages], empty[kStages];
    Barrier turn[kConsumers];  // the other consumer has queued its unit's last step
    Barrier fetched[kConsumerWarps][kBuffers];

    __device__ const Unit& wait_for_unit(int nth) {
      posted[nth % kQueueSlots].wait(nth / kQueueSlots % 2);
      return queue[nth % kQueueSlots];
    }
  };

  // An empty group takes one step, of zeros.
  __device__ static int steps_of(const Unit& unit) {
    return (max(unit.terms.size(), 1) + kStepTerms - 1) / kStepTerms;
  }
};

// Where a box of an operand comes from.
struct Source {
  const CUtensorMap* map;
  Corner corner;
};

// Queues one stage's products. `right` moves on by `right_stride` for each instruction's terms.
template <typename Tile, DType kType, int kCount>
__device__ void multiply_step(float (&sums)[kHalves][kCount], uint64_t left, uint64_t right,
                              int right_stride) {
#pragma unroll
  for (int i = 0; i < Tile::kStepTerms / kMmaTerms; ++i) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      mma<kType, Tile::kLeft, Tile::kRight>(
          sums[half], left + half * (Tile::kBoxBytes >> 4) + i * next_terms(Tile::kLeft),
          right + i * right_stride);
    }
  }
}

struct NoRowSums {
  __device__ static void prepare(uint16_t*) {}
  template <typename Parameters>
  __device__ NoRowSums(const Parameters&, const Unit&) {}
  __device__ void take_turn(int, uint64_t, const uint16_t*) {}
  __device__ void store(const Unit&, int) {}
};

// A position in the ring of stages.
template <int kStages>
class Ring {
 public:
  __device__ int stage() const { return steps_ % kStages; }
  __device__ int previous() const { return (steps_ - 1) % kStages; }
  __device__ uint32_t parity() const { return steps_ / kStages % 2; }
  __device__ void advance(int steps = 1) { steps_ += steps; }

 private:
  static_assert((kStages & (kStages - 1)) == 0, "the count wraps round");
  uint32_t steps_ = 0;
};

}  // namespace fused_wgrad::sm90
