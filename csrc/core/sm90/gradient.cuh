// The GEMM's work for a weight gradient: main_grad += grad_output^T @ input. The operands are read
// as they lie, a row for each token, and the tensor cores transpose them.
#pragma once

#include "bias_sums.cuh"
#include "gradient_parameters.cuh"

namespace fused_wgrad::sm90 {

// Units are taken from a counter, so the clusters that run do the work of any that cannot start.
class GradientUnits {
 public:
  __device__ explicit GradientUnits(const GradientParameters& parameters)
      : parameters_(parameters) {
    if (parameters.units_taken != nullptr) wait_for_previous_kernel();
    count_ = parameters.schedule.units();
  }

  __device__ Unit take(int nth) const {
    int index = nth == 0 ? blockIdx.x / kClusterBlocks : count_;
    if (parameters_.units_taken != nullptr) {
      index = uniform(lane_index() == 0 ? atomicAdd(parameters_.units_taken, 1) : 0);
    }
    return index < count_ ? parameters_.schedule.unit(index) : Unit{};
  }

 private:
  const GradientParameters& parameters_;
  int count_;
};

template <DType kType_, typename Element, typename RowSums_ = NoRowSums>
struct Gradient {
  static constexpr DType kType = kType_;
  static constexpr bool kRunsBesideTransfers = false;
  using Parameters = GradientParameters;
  using Tile = GradientTile;
  using Units = GradientUnits;
  using Epilogue = AddToOutput<Tile, Element>;
  using RowSums = RowSums_;

  __device__ static Source left(const Parameters& parameters, const Unit& unit, int token,
                                int row) {
    return {&parameters.left, corner(parameters, unit, token, row)};
  }

  __device__ static Source right(const Parameters& parameters, const Unit& unit, int token,
                                 int column) {
    return {&parameters.right, corner(parameters, unit, token, column)};
  }

 private:
  __device__ static Corner corner(const Parameters& parameters, const Unit& unit, int token,
                                  int feature) {
    if (parameters.schedule.groups == nullptr) return {feature, token, 0};
    // A group's short last step starts at a negative row, which TMA fills with zeros.
    return {feature, min(unit.terms.end - token - Tile::kStepTerms, 0), token};
  }
};

}  // namespace fused_wgrad::sm90
