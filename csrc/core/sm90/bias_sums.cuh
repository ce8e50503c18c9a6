// The bias gradient, taken from the stages of grad_output that the GEMM has loaded anyway.
#pragma once

#include "../numeric.cuh"
#include "layout.cuh"

namespace fused_wgrad::sm90 {

// The column sums of grad_output, as its product with a matrix of ones.
template <typename Tile, DType kType>
class BiasSums {
 public:
  __device__ BiasSums(typename Tile::Shared& shared, const Assignment& assignment, int warp)
      : shared_(shared), warp_(warp), next_step_(uniform(assignment.first_bias_step)) {
    // There are no registers to keep this in during the main loop.
    if (lane_index() == 0) shared.bias_places[warp] = assignment.bias_place;
    __syncwarp();
  }

  __device__ void take_turn(int step, uint64_t grad_output, const Schedule& schedule) {
    if (step != next_step_) return;
    next_step_ += schedule.column_tiles;
    // A descriptor with no strides: each of its blocks is the same ones.
    const uint64_t ones = (shared_address(shared_.ones) & 0x3ffff) >> 4;
    mma_begin();
#pragma unroll
    for (int i = 0; i < Tile::kMmasPerStep; ++i) {
      mma<kType>(sums_, grad_output + i * kNextTokens, ones);
    }
  }

  // A tile that is not split also clears the slots that its other parts would have filled.
  __device__ void store(const GemmParameters& parameters) {
    pin(sums_);
    const auto [offset, slots] = shared_.bias_places[warp_];
    __syncwarp();
    const int lane = lane_read_anew();
    if (lane % 4 != 0) return;
    float* rows = parameters.bias_parts + offset + warp_ * kStripRows + lane / 4;
#pragma unroll 1
    for (int slot = 0; slot < slots; ++slot, rows += parameters.schedule.row_tiles * kTileRows) {
      rows[0] = slot == 0 ? sums_[0] : 0.0f;
      rows[8] = slot == 0 ? sums_[2] : 0.0f;
    }
  }

 private:
  typename Tile::Shared& shared_;
  const int warp_;
  int next_step_;
  float sums_[4] = {};
};

struct NoBias {
  template <typename Shared>
  __device__ NoBias(Shared&, const Assignment&, int) {}
  __device__ void take_turn(int, uint64_t, const Schedule&) {}
  __device__ void store(const GemmParameters&) {}
};

}  // namespace fused_wgrad::sm90
