// How AdamW's two moments are stored: the codecs that its kernel takes as a parameter. Each is made
// for one chunk, and says how the threads go through it. fused_wgrad/_kernels/_codec.py has the
// 8-bit one in PyTorch.
#pragma once

#include "elementwise.cuh"
#include "master.cuh"

namespace fused_wgrad {

constexpr int kPadding = -1;  // the offset of an index that stands for no element

template <int kSize>
struct Moments {
  Pack<float, kSize> average, square;
};

struct Fp32Codec {
  using Remainder = MasterRemainder;
  static constexpr int kPack = kPackSize, kGrain = kPack, kTableUnit = 1;
  static constexpr int kPacksInFlight = 4;  // a block starts all of its chunk's loads at once
  static constexpr int kBlocksPerSm = gpu::least_blocks_per_sm(2);

  template <int kSize>
  using Stored = Moments<kSize>;

  float *averages, *squares;
  int64_t start;  // of the chunk, in its tensor

  __device__ bool is_aligned() const { return start_packs<kPack>(averages, squares); }

  // The element that `index` stands for, counted from `start`.
  template <int kSize>
  __device__ int offset(int index) const {
    return index;
  }

  template <int kSize>
  __device__ Stored<kSize> load(int index, int) const {
    Stored<kSize> stored;
    stored.average.load(averages + index);
    stored.square.load(squares + index);
    return stored;
  }

  template <int kSize>
  __device__ Moments<kSize> decode(const Stored<kSize>& stored) const {
    return stored;
  }

  template <int kSize>
  __device__ void store(const Moments<kSize>& moments, int index, int) const {
    moments.average.store(averages + index);
    moments.square.store(squares + index);
  }

  // A GPU's root and division take a slow path for zeros and tiny numbers. Those are the moments of
  // unused experts and embedding rows, so the two are given other operands there.
  static constexpr float kTiny = 0x1p-80f;

  __device__ static float root(float square) {
    const bool is_tiny = square < kTiny;
    const float scaled = is_tiny ? fmaxf(square * 0x1p100f, kTiny) : square;
    return sqrtf(scaled) * (square == 0 ? 0.0f : is_tiny ? 0x1p-50f : 1.0f);
  }

  __device__ static float quotient(float dividend, float divisor) {
    const bool is_tiny = fabsf(dividend) < kTiny;
    return (is_tiny ? 0x1p-40f : dividend) / divisor * (is_tiny ? dividend * 0x1p40f : 1.0f);
  }
};

// One instruction each, good to two last places. Denormal numbers count as zero.
#ifdef FUSED_WGRAD_ROCM
#define FAST_FUNCTION(name, ptx, amd) \
  __device__ inline float name(float x) { return __builtin_amdgcn_##amd(x); }
#else
#define FAST_FUNCTION(name, ptx, amd)              \
  __device__ inline float name(float x) {          \
    asm(#ptx ".approx.ftz.f32 %0, %0;" : "+f"(x)); \
    return x;                                      \
  }
#endif
FAST_FUNCTION(fast_exp2, ex2, exp2f)
FAST_FUNCTION(fast_log2, lg2, logf)
FAST_FUNCTION(fast_root, sqrt, sqrtf)
FAST_FUNCTION(fast_reciprocal, rcp, rcpf)
#undef FAST_FUNCTION

// A byte for each moment, and 64 bits of scales for each block of 32 elements along a row.
//
//   square   0 is zero. 1 to 255 are evenly spaced in log2, from the block's least to its greatest.
//   average  Divided by the stored square's root, and counted in the block's unit.
//   scales   From the top: the unit as bf16, then the greatest and the least square, each as
//            24 bits of floor((log2 + 126) * 2^16).
//
// A chunk's indices count each row as whole blocks. Neighbouring lanes share a block.
struct Int8Codec {
  using Remainder = MasterByte;
  static constexpr int kPack = 8, kGrain = kPack * kWarpSize;
  // The table counts in so many elements. Arithmetic limits this codec as much as memory does, and
  // a thread spreads its set-up over a longer chunk.
  static constexpr int kTableUnit = 8;
  static constexpr int kPacksInFlight = 1;
  static constexpr int kBlocksPerSm = gpu::least_blocks_per_sm(4);

  template <int kSize>
  struct Stored {
    Pack<int8_t, kSize> average;
    Pack<uint8_t, kSize> square;
    uint64_t scales;
  };

  int8_t* averages;
  uint8_t* squares;
  uint64_t* scales;
  int64_t start;
  unsigned row_blocks, first_block;  // the chunk starts at this block of its row
  int row_padding;
  unsigned place, step;  // the noise comes from these. `place` is the chunk's, in the whole tensor
  float negligible;      // a square that adds nothing to eps

  __device__ bool is_aligned() const {
    return row_padding == 0 && start_packs<kPack>(averages, squares);
  }

  template <int kSize>
  __device__ int offset(int index) const {
    if (kSize > 1 || row_padding == 0) return index;
    const unsigned block = first_block + index / kCodeBlock, rows = block / row_blocks;
    const bool is_padding =
        block + 1 == (rows + 1) * row_blocks && index % kCodeBlock >= kCodeBlock - row_padding;
    return is_padding ? kPadding : index - static_cast<int>(rows) * row_padding;
  }

  template <int kSize>
  __device__ Stored<kSize> load(int index, int offset) const {
    Stored<kSize> stored{};
    stored.scales = scales[index / kCodeBlock];
    if (kSize > 1 || offset != kPadding) {
      stored.average.load(averages + offset);
      stored.square.load(squares + offset);
    }
    return stored;
  }

  template <int kSize>
  __device__ Moments<kSize> decode(const Stored<kSize>& stored) const {
    const Grid grid(stored.scales & kLogMask, stored.scales >> 24 & kLogMask);
    const float unit = __uint_as_float(static_cast<unsigned>(stored.scales >> 48) << 16);
    Moments<kSize> moments;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const float code = stored.square.values[i];
      const float root = code == 0 ? 0.0f : fast_exp2(grid.log_root(code));
      moments.square.values[i] = rounded_product(root, root);
      moments.average.values[i] = rounded_product(stored.average.values[i] * unit, root);
    }
    return moments;
  }

  template <int kSize>
  __device__ void store(Moments<kSize> moments, int index, int offset) const {
    float logs[kSize], least = kMostLog, greatest = kLeastLog;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      float &average = moments.average.values[i], &square = moments.square.values[i];
      // An element that gets no more gradients would stretch its block's grid without end.
      const bool is_kept =
          square >= (average == 0 ? negligible : kLeastSquare) && square < kMostSquare;
      // fminf, fmaxf and comparisons pass over a NaN, so it ends as code 0.
      if (!is_kept) average = 0, square = NAN;
      logs[i] = fast_log2(square);
      least = fminf(least, logs[i]), greatest = fmaxf(greatest, logs[i]);
    }
    greatest = block_max<kSize>(greatest);
    least = fminf(-block_max<kSize>(-least), greatest);
    const unsigned bottom = fixed_point(fmaxf(least, kLeastLog)), top = fixed_point(greatest);
    const Grid grid(bottom, top);
    const float share_per_log = 0.5f / 254 * fast_reciprocal(grid.spacing);
    const float root_ratio = fast_exp2(-grid.spacing), square_ratio = fast_exp2(2 * grid.spacing);

    Stored<kSize> stored;
    float ratios[kSize], largest = 0;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      // Code 1 is the least, so half a code further up rounds to the code below the square.
      const float share = fmaf(logs[i] - 2 * grid.least, share_per_log, 0.5001f / 254);
      const float lower = fmaf(fminf(fmaxf(share, 0.0f), 1.0f), 254, kRounder);
      const float inv_root = fast_exp2(-grid.log_root(lower - kRounder));
      // The odds go by the square itself, not by its logarithm, so that its mean is right.
      const bool rounds_up =
          moments.square.values[i] * inv_root * inv_root >
          fmaf(noise(index + i, kSquareNoise, square_jump()), square_ratio - 1, 2 - square_ratio);
      stored.square.values[i] = __float_as_int(lower) + rounds_up;
      ratios[i] = moments.average.values[i] * inv_root;
      if (rounds_up) ratios[i] *= root_ratio;
      largest = fmaxf(largest, fabsf(ratios[i]));
    }
    const unsigned unit_bits =
        (__float_as_uint(block_max<kSize>(largest) * kUnitShare) + 0xffff) >> 16;
    const float unit = __uint_as_float(unit_bits << 16);
    const float inv_unit = unit > kLeastSquare ? fast_reciprocal(unit) : 0.0f;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const float code = fmaf(ratios[i], inv_unit, noise(index + i, kAverageNoise) - 1.5f);
      stored.average.values[i] = __float_as_int(code + kRounder);
    }
    if (kSize > 1 || offset != kPadding) {
      stored.average.store(averages + offset);
      stored.square.store(squares + offset);
    }
    if (index % kCodeBlock == 0) {
      scales[index / kCodeBlock] = uint64_t{unit_bits} << 48 | uint64_t{top} << 24 | bottom;
    }
  }

  __device__ unsigned master_noise(int index) const {
    return noise_bits(index, kMasterNoise) >> 24;
  }

  // With exact ones, arithmetic would take longer than memory does. A denormal square would have a
  // root of zero, and beside a tiny eps its step would be huge.
  __device__ static float root(float square) { return fast_root(fmaxf(square, kLeastSquare)); }
  __device__ static float quotient(float a, float b) { return a * fast_reciprocal(b); }

  static constexpr float kLeastSquare = 0x1p-126f;

 private:
  static constexpr float kMostSquare = 0x1p127f, kLeastLog = -126, kMostLog = 127;
  static constexpr unsigned kLogMask = 0xffffff;
  static constexpr float kUnitShare = 1 / 126.99f;  // with noise, 127 might round to 128
  static constexpr float kRounder = 0x1.8p23f;      // adding it leaves an integer in the low bits

  // The logarithms of the roots of a block's squares.
  struct Grid {
    float least, spacing;

    __device__ Grid(unsigned bottom, unsigned top)
        : least(fmaf(bottom, 0x1p-17f, kLeastLog / 2)),
          spacing(rounded_product(top + 1 - bottom, 0x1p-17f / 254)) {}

    __device__ float log_root(float code) const { return fmaf(code, spacing, least - spacing); }
  };

  // An element's noise goes round a circle by an irrational share at each step. So its roundings
  // make up for each other, and a run ends a sixth nearer to exact AdamW than with random noise.
  struct Strides {
    unsigned element, step;
  };
  static constexpr Strides kSquareNoise{0xd1b54a33, 0x9e3779b9};
  static constexpr Strides kAverageNoise{0xabc98389, 0xbb67ae85};
  static constexpr Strides kMasterNoise{0x8cb92ba7, 0x6a09e667};

  __device__ unsigned noise_bits(int index, Strides strides) const {
    return (place + index) * strides.element + step * strides.step;
  }

  // From 1 to below 2.
  __device__ float noise(int index, Strides strides, unsigned jump = 0) const {
    return __uint_as_float(0x3f800000 | (noise_bits(index, strides) + jump) >> 9);
  }

  // A square's odds depend on its earlier roundings, so a periodic gradient could keep in time with
  // the noise, and bias it. Its noise therefore jumps at random every 16 steps.
  __device__ unsigned square_jump() const {
    unsigned jump = step / 16 * kSquareNoise.step;
    jump = (jump ^ jump >> 16) * 0x2c1b3c6d;
    return (jump ^ jump >> 16) * 0x2c1b3c6d;
  }

  __device__ static unsigned fixed_point(float log) {
    return __float2int_rd(log * 0x1p16f) - static_cast<int>(kLeastLog) * 0x10000;
  }

  template <int kSize>
  __device__ static float block_max(float value) {
#pragma unroll
    for (int distance = kCodeBlock / kSize / 2; distance > 0; distance /= 2) {
      value = fmaxf(value, gpu::shuffle_xor(value, distance));
    }
    return value;
  }
};

}  // namespace fused_wgrad
