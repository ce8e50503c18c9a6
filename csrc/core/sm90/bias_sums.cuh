// The bias gradient, taken from the stages of grad_output that the GEMM has loaded anyway.
#pragma once

#include "../numeric.cuh"
#include "gradient_parameters.cuh"

namespace fused_wgrad::sm90 {

// The column sums of grad_output, as its product with a matrix of ones. The tiles of a row take the
// steps in turns, so that all are slowed alike and very little.
template <DType kType>
class BiasSums {
 public:
  template <int kCount>
  __device__ static void prepare(uint16_t (&ones)[kCount]) {
    if (threadIdx.x < kCount) ones[threadIdx.x] = kType == DType::kBFloat16 ? 0x3f80 : 0x3c00;
  }

  __device__ BiasSums(const GradientParameters& parameters, const Unit& unit)
      : parameters_(parameters) {
    const int turns = parameters.schedule.column_tiles;
    const int steps_before = unit.terms.begin / GradientTile::kStepTerms;
    next_step_ = uniform((unit.column_tile + turns - steps_before % turns) % turns);
  }

  __device__ void take_turn(int step, uint64_t grad_output, const uint16_t* ones_in_shared) {
    if (step != next_step_) return;
    next_step_ += parameters_.schedule.column_tiles;
    // A descriptor with no strides: each of its blocks is the same ones.
    const uint64_t ones = (shared_address(ones_in_shared) & 0x3ffff) >> 4;
    mma_begin();
    multiply_step<GradientTile, kType>(sums_, grad_output, ones, 0);
  }

  // The tile's earlier parts must have been added.
  __device__ void store(const Unit& unit, int first_row) {
    pin(sums_);
    const int lane = lane_read_anew();
    if (lane % 4 != 0) return;
    const int64_t slot = int64_t{unit.column_tile} * parameters_.schedule.row_tiles * kTileRows;
    float* rows = parameters_.bias_parts + slot + unit.row + first_row + lane / 4;
#pragma unroll
    for (int i = 0; i < 2 * kHalves; ++i) {
      float* row = rows + i / 2 * kMmaRows + i % 2 * 8;
      const float sum = sums_[i / 2][i % 2 * 2];
      if (unit.part == 0) {
        *row = sum;
      } else {
        atomicAdd(row, sum);  // nothing competes, but unlike a load this does not stall the warp
      }
    }
  }

 private:
  const GradientParameters& parameters_;
  int next_step_;
  float sums_[kHalves][4] = {};
};

}  // namespace fused_wgrad::sm90
