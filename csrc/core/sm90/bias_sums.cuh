// The bias gradient, taken from the stages of grad_output that the GEMM has loaded anyway.
#pragma once

#include "../numeric.cuh"
#include "layout.cuh"

namespace fused_wgrad::sm90 {

// The column sums of grad_output, as its product with a matrix of ones. The tiles of a row take the
// steps in turns, so that all are slowed alike and very little.
template <typename Tile, DType kType>
class BiasSums {
 public:
  __device__ BiasSums(const GemmParameters& parameters, const Unit& unit, int first_row)
      : parameters_(parameters) {
    const Schedule& schedule = parameters.schedule;
    const int turns = schedule.column_tiles, turn = unit.corner.column / Tile::kColumns;
    const int steps_before = unit.tokens.begin / Tile::kStepTokens;
    next_step_ = uniform((turn + turns - steps_before % turns) % turns);
    const int slot = turn * schedule.parts + unit.part;
    offset_ = uniform(slot * schedule.row_tiles * kTileRows + unit.corner.row + first_row);
    slots_ = uniform(unit.scratch_slab != kNotSplit ? 1 : schedule.parts);
  }

  __device__ void take_turn(int step, uint64_t grad_output, const uint16_t* ones_in_shared) {
    if (step != next_step_) return;
    next_step_ += parameters_.schedule.column_tiles;
    // A descriptor with no strides: each of its blocks is the same ones.
    const uint64_t ones = (shared_address(ones_in_shared) & 0x3ffff) >> 4;
    mma_begin();
    multiply_step<Tile, kType>(sums_, grad_output, ones, 0);
  }

  // A tile that is not split also clears the slots that its other parts would have filled.
  __device__ void store() {
    pin(sums_);
    const int lane = lane_read_anew();
    if (lane % 4 != 0) return;
    float* rows = parameters_.bias_parts + offset_ + lane / 4;
#pragma unroll 1
    for (int slot = 0; slot < slots_; ++slot, rows += parameters_.schedule.row_tiles * kTileRows) {
#pragma unroll
      for (int half = 0; half < kHalves; ++half) {
        rows[half * kMmaRows] = slot == 0 ? sums_[half][0] : 0.0f;
        rows[half * kMmaRows + 8] = slot == 0 ? sums_[half][2] : 0.0f;
      }
    }
  }

 private:
  const GemmParameters& parameters_;
  int next_step_;
  int offset_, slots_;  // in bias_parts
  float sums_[kHalves][4] = {};
};

struct NoBias {
  __device__ NoBias(const GemmParameters&, const Unit&, int) {}
  __device__ void take_turn(int, uint64_t, const uint16_t*) {}
  __device__ void store() {}
};

}  // namespace fused_wgrad::sm90
