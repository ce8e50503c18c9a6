// The small kernels after the GEMM. Each adds what the GEMM left in scratch, in a fixed order.
#pragma once

#include "../numeric.cuh"
#include "ptx.cuh"
#include "schedule.h"
#include "tensor_map.h"

namespace fused_wgrad::sm90 {

constexpr int kFloatsPerVector = Vector<float>::kSize;

// A block takes one strip of a split tile, and a thread one vector of it.
__global__ void add_split_tiles(Schedule schedule, const float* scratch, Slabs main_grad,
                                bool overwrite, float* strip_squares) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int index = blockIdx.x / kStripsPerTile, strip = blockIdx.x % kStripsPerTile;
  if (index >= schedule.split_tiles()) return;
  const SplitTile tile = schedule.split_tile(index);
  const int within = strip * kStripRows * schedule.tile_columns + threadIdx.x * kFloatsPerVector;
  const int64_t row = tile.corner.row + within / schedule.tile_columns;
  const int64_t column = tile.corner.column + within % schedule.tile_columns;

  float squares = 0;
  if (row < main_grad.first.rows && column < main_grad.first.columns) {
    auto* target = reinterpret_cast<float4*>(static_cast<float*>(main_grad.first.data) +
                                             tile.slab * main_grad.slab_stride +
                                             row * main_grad.first.row_stride + column);
    const auto plus = [](float4 a, float4 b) {
      return float4{a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
    };
    const float4 old = overwrite ? float4{} : *target;
    float4 sum{};
#pragma unroll 4
    for (int part = 0; part < tile.parts; ++part) {
      const int64_t slab = tile.first_slab + part * tile.slab_stride;
      const float* values = scratch + slab * kTileRows * schedule.tile_columns + within;
      sum = plus(sum, __ldcg(reinterpret_cast<const float4*>(values)));
    }
    *target = sum = plus(old, sum);
    squares = (sum.x * sum.x + sum.y * sum.y) + (sum.z * sum.z + sum.w * sum.w);
  }
  if (strip_squares == nullptr) return;
  squares = block_reduce(squares, Sum{});
  if (threadIdx.x == 0) strip_squares[tile.tile * kStripsPerTile + strip] = squares;
}

// A block for each group.
__global__ void add_strip_squares(const float* strip_squares, int strips, float* sq_norm) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const float* of_group = strip_squares + int64_t{blockIdx.x} * strips;
  const double mine = strided_reduce(of_group, threadIdx.x, strips, blockDim.x, Sum{});
  const double total = block_reduce(mine, Sum{});
  if (threadIdx.x == 0) sq_norm[blockIdx.x] = total;
}

// A thread for each output feature. `parts` holds `slots` rows of `padded_features`.
__global__ void add_bias_parts(const float* parts, int slots, int padded_features, int features,
                               bool overwrite, float* bias_grad) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int feature = blockIdx.x * blockDim.x + threadIdx.x;
  if (feature >= features) return;
  const float sum =
      strided_reduce(parts, feature, int64_t{slots} * padded_features, padded_features, Sum{});
  bias_grad[feature] = overwrite ? sum : bias_grad[feature] + sum;
}

}  // namespace fused_wgrad::sm90
