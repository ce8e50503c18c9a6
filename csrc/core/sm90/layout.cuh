// The GEMM kernel's parameters and its shared-memory map, derived from the tile's width.
#pragma once

#include "ptx.cuh"
#include "schedule.h"
#include "wgmma.cuh"

namespace fused_wgrad::sm90 {

constexpr int kWarpgroupThreads = 128;
constexpr int kConsumerWarps = kBlockRows / kStripRows;
constexpr int kBlockThreads = kWarpgroupThreads + kConsumerWarps * gpu::kWarpSize;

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

struct BiasPlace {
  int offset, slots;  // in bias_parts
};

// What the producer tells the consumers with a unit's first stage.
struct alignas(16) Assignment {
  Corner corner;   // of this block's rows, in main_grad or in split scratch
  int tile;        // or kInScratch
  int steps;       // zero when no unit is left
  int has_tokens;  // an empty group is visited only to be zeroed or measured
  int first_bias_step;
  BiasPlace bias_place;
};
constexpr int kInScratch = -1;

template <int kColumns_, int kStepTokens_, int kStages_, int kBuffers_>
struct Tile {
  static constexpr int kColumns = kColumns_;
  static constexpr int kStepTokens = kStepTokens_;
  static constexpr int kStages = kStages_;
  static constexpr int kBuffers = kBuffers_;
  static constexpr int kSlices = kColumns / kSliceColumns;
  static constexpr int kMmasPerStep = kStepTokens / kMmaTokens;
  static constexpr int kBoxBytes = kStepTokens * kSwizzleBytes;

  struct Stage {
    char grad_output[kBlockRows / kBoxFeatures][kBoxBytes];
    char input[kColumns / kBoxFeatures][kBoxBytes];
  };

  struct alignas(kSwizzleGroupBytes) Shared {
    Stage stages[kStages];
    char buffers[kConsumerWarps][kBuffers][kSliceBytes];
    uint16_t ones[kMmaTokens * 8];
    Assignment assignments[kStages];
    BiasPlace bias_places[kConsumerWarps];
    Barrier full[kStages], empty[kStages];
    Barrier fetched[kConsumerWarps][kBuffers];
  };
};

// Columns, tokens in a stage, stages, and epilogue buffers for each warp. The wide tile has short
// stages because its buffers leave room for only three long ones.
using WideTile = Tile<256, 32, 6, 4>;
using MediumTile = Tile<192, 64, 4, 4>;
using NarrowTile = Tile<128, 64, 6, 2>;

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
};

}  // namespace fused_wgrad::sm90
