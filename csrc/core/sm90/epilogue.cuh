// How one warp's rows of a finished tile reach memory, while the other warpgroup multiplies.
//
// The warp has a strip of 16 rows in each half of the tile, and cuts them into slices of 32
// columns. A slice leaves through one of the warp's own buffers: TMA fetches the old gradient into
// it, the warp adds and squares, and TMA stores it. The first slices are fetched before the main
// loop, and each later one as soon as its buffer is free.
#pragma once

#include "../numeric.cuh"
#include "layout.cuh"

namespace fused_wgrad::sm90 {

template <typename Tile>
class Epilogue {
  static constexpr int kBuffers = Tile::kBuffers;
  static constexpr int kSlicesInStrip = Tile::kColumns / kSliceColumns;
  static constexpr int kSlices = kHalves * kSlicesInStrip;

 public:
  __device__ Epilogue(typename Tile::Shared& shared, const GemmParameters& parameters, int warp,
                      int first_row)
      : shared_(shared), parameters_(parameters), warp_(warp), first_row_(first_row) {}

  __device__ void begin_tile(const Unit& unit) {
    in_scratch_ = uniform(unit.scratch_slab != kNotSplit);
    const Corner tile = in_scratch_ ? Corner{0, 0, unit.scratch_slab}
                                    : Corner{unit.corner.column, unit.corner.row, unit.slab};
    corner_ = {uniform(tile.column), uniform(tile.row) + first_row_, uniform(tile.slab)};
    tile_ = uniform(unit.tile);
    // An empty group is visited only to be zeroed, or to be measured.
    changes_ = parameters_.overwrite || uniform(unit.tokens.end > unit.tokens.begin);
    if (is_elected()) {
      wait_for_stores_except<0>();
#pragma unroll
      for (int slice = 0; slice < kBuffers; ++slice) fetch(slice);
    }
    __syncwarp();
  }

  // For a consumer's last tile, whose epilogue little or nothing hides: brings its other slices
  // into L2 at once. Done for every tile, that would push the operands out.
  __device__ void hurry() {
    if (adds_old_values() && is_elected()) {
#pragma unroll
      for (int slice = kBuffers; slice < kSlices; ++slice) {
        tma_prefetch(parameters_.main_grad, corner_of(slice));
      }
    }
    __syncwarp();
  }

  __device__ void end_tile(const typename Tile::Sums& sums) {
    float squares = 0;
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const int half = slice / kSlicesInStrip, within = slice % kSlicesInStrip;
      squares += merge(sums[half] + within * kSliceValues, slice % kBuffers);
      publish_shared_writes();
      __syncwarp();
      if (is_elected()) {
        store(slice);
        if (slice > 0 && slice - 1 + kBuffers < kSlices) {
          wait_for_stores_except<1>();
          fetch(slice - 1 + kBuffers);
        }
      }
      __syncwarp();
      if (within == kSlicesInStrip - 1) {
        report(squares, half);
        squares = 0;
      }
    }
  }

  __device__ void finish() {
    if (is_elected()) wait_for_stores_to_land();
  }

 private:
  __device__ bool adds_old_values() const { return !parameters_.overwrite && !in_scratch_; }

  __device__ Corner corner_of(int slice) const {
    return {corner_.column + slice % kSlicesInStrip * kSliceColumns,
            corner_.row + slice / kSlicesInStrip * kMmaRows, corner_.slab};
  }

  __device__ void fetch(int slice) {
    if (!adds_old_values()) return;
    Barrier& fetched = shared_.fetched[warp_][slice % kBuffers];
    fetched.arrive_expecting(kSliceBytes);
    tma_load(shared_.buffers[warp_][slice % kBuffers], parameters_.main_grad, corner_of(slice),
             fetched, Keep::kBriefly);
  }

  __device__ void store(int slice) {
    if (!changes_) return;
    tma_store(shared_.buffers[warp_][slice % kBuffers],
              in_scratch_ ? parameters_.split_scratch : parameters_.main_grad, corner_of(slice),
              in_scratch_ ? Keep::kNormally : Keep::kBriefly);
  }

  // Where this thread's accumulators 2 * pair and 2 * pair + 1 of a slice lie in a buffer.
  __device__ float2& pair_in(int buffer, int lane, int pair) {
    const int row = lane / 4 + 8 * (pair % 2);
    const int column = 8 * (pair / 2) + 2 * (lane % 4);
    const int swizzled = column * sizeof(float) ^ row % 8 * kVectorBytes;
    return reinterpret_cast<float2&>(
        shared_.buffers[warp_][buffer][row * kSwizzleBytes + swizzled]);
  }

  // Leaves the slice's new values in the buffer, and returns this thread's sum of their squares.
  // Outside main_grad they are zero, if the operands are finite.
  __device__ float merge(const float* values, int buffer) {
    const bool adds = adds_old_values();
    if (adds) {
      shared_.fetched[warp_][buffer].wait(fetch_parities_ >> buffer & 1);
      fetch_parities_ ^= 1 << buffer;
    }
    const int lane = lane_read_anew();
    constexpr int kPairsAtOnce = 4;  // hides the latency of loads, within the registers left
    float even = 0, odd = 0;
#pragma unroll
    for (int first = 0; first < kSliceValues / 2; first += kPairsAtOnce) {
      float2 old[kPairsAtOnce];
#pragma unroll
      for (int i = 0; i < kPairsAtOnce; ++i)
        old[i] = adds ? pair_in(buffer, lane, first + i) : float2{};
#pragma unroll
      for (int i = 0; i < kPairsAtOnce; ++i) {
        const int pair = first + i;
        const float2 updated{old[i].x + values[2 * pair], old[i].y + values[2 * pair + 1]};
        pair_in(buffer, lane, pair) = updated;
        even = fmaf(updated.x, updated.x, even);
        odd = fmaf(updated.y, updated.y, odd);
      }
    }
    return even + odd;
  }

  __device__ void report(float squares, int half) {
    if (parameters_.strip_squares == nullptr || in_scratch_) return;
    const float of_strip = warp_reduce(squares, Sum{});
    const int strip = (first_row_ + half * kMmaRows) / kStripRows;
    if (lane_index() == 0) parameters_.strip_squares[tile_ * kStripsPerTile + strip] = of_strip;
  }

  typename Tile::Shared& shared_;
  const GemmParameters& parameters_;
  const int warp_, first_row_;

  Corner corner_;  // of the warp's first strip, in main_grad or in split scratch
  int tile_;
  bool in_scratch_, changes_;
  uint32_t fetch_parities_ = 0;  // a bit for each buffer
};

}  // namespace fused_wgrad::sm90
