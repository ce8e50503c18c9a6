// The small kernels around the GEMM. Those after it add what it left in scratch, in a fixed order.
#pragma once

#include "../numeric.cuh"
#include "ptx.cuh"

namespace fused_wgrad::sm90 {

// Each call has counters of its own, so streams and graphs never share one.
__global__ void clear_counters(int* counters, int64_t count) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index < count) counters[index] = 0;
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
