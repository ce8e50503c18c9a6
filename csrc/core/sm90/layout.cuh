// The GEMM kernel's parameters and its shared-memory map, derived from the tile's width.
#pragma once

#include "ptx.cuh"
#include "schedule.h"
#include "wgmma.cuh"

namespace fused_wgrad::sm90 {

constexpr int kWarpgroupWarps = 4;
constexpr int kConsumers = 2;  // warpgroups
constexpr int kConsumerWarps = kConsumers * kWarpgroupWarps;
constexpr int kBlockThreads = (kWarpgroupWarps + kConsumerWarps) * gpu::kWarpSize;
constexpr int kHalves = kBlockRows / kMmaRows;  // of a block's rows, an instruction each

constexpr int kBoxFeatures = kSwizzleBytes / 2;               // of a 16-bit operand
constexpr int kSliceColumns = kSwizzleBytes / sizeof(float);  // of main_grad
constexpr int kSliceBytes = kStripRows * kSwizzleBytes;
constexpr int kSliceValues = kStripRows * kSliceColumns / gpu::kWarpSize;  // in each thread

struct GemmParameters {
  CUtensorMap grad_output, input, main_grad, split_scratch;
  Schedule schedule;
  bool overwrite;
  float* strip_squares;  // optional: [tile][strip]
  float* bias_parts;     // optional: [column tile][part][row]
};

template <int kColumns_, int kStepTokens_, int kStages_, int kBuffers_>
struct Tile {
  static constexpr int kColumns = kColumns_;
  static constexpr int kStepTokens = kStepTokens_;
  static constexpr int kStages = kStages_;
  static constexpr int kBuffers = kBuffers_;
  static constexpr int kMmasPerStep = kStepTokens / kMmaTokens;
  static constexpr int kBoxBytes = kStepTokens * kSwizzleBytes;

  // Each block loads part of every stage for both, which keeps them in step.
  static_assert(kColumns / kBoxFeatures >= kClusterBlocks);

  using Sums = float[kHalves][kStripRows * kColumns / gpu::kWarpSize];  // in each thread

  struct Stage {
    char grad_output[kHalves][kBoxBytes];
    char input[kColumns / kBoxFeatures][kBoxBytes];
  };

  struct alignas(kSwizzleGroupBytes) Shared {
    Stage stages[kStages];
    char buffers[kConsumerWarps][kBuffers][kSliceBytes];
    uint16_t ones[kMmaTokens * 8];
    Barrier full[kStages], empty[kStages];
    Barrier turn[kConsumers];  // the other consumer has queued its tile's last step
    Barrier fetched[kConsumerWarps][kBuffers];
  };
};

// Columns, tokens in a stage, stages, and epilogue buffers for each warp. The wide tile has short
// stages, so that more of its ring is being filled at any time.
using WideTile = Tile<192, 32, 8, 4>;
using NarrowTile = Tile<128, 64, 5, 4>;

// Queues one stage's products. `right` moves on by `right_stride` for each instruction's tokens.
template <typename Tile, DType kType, int kCount>
__device__ void multiply_step(float (&sums)[kHalves][kCount], uint64_t left, uint64_t right,
                              int right_stride) {
#pragma unroll
  for (int i = 0; i < Tile::kMmasPerStep; ++i) {
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      mma<kType>(sums[half], left + half * (Tile::kBoxBytes >> 4) + i * kNextTokens,
                 right + i * right_stride);
    }
  }
}

// A position in the ring of stages.
template <int kStages>
struct Ring {
  int stage = 0;
  uint32_t parity = 0;

  __device__ int previous() const { return (stage > 0 ? stage : kStages) - 1; }

  __device__ void advance() {
    if (++stage == kStages) {
      stage = 0;
      parity ^= 1;
    }
  }

  __device__ void skip(int steps) {
    parity ^= (stage + steps) / kStages % 2;
    stage = (stage + steps) % kStages;
  }
};

}  // namespace fused_wgrad::sm90
