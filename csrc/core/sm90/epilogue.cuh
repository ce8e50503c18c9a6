// How one warp's strip of a finished tile reaches memory while the tensor cores go on to the next.
//
// A strip is cut into slices of 16 x 32. A slice leaves through one of the warp's own buffers: TMA
// fetches the old gradient into it, the warp adds and squares, and TMA stores it. When a tile ends,
// its first slices leave at once, their old values being there already, and the rest are parked in
// spare registers. These chores are then spread evenly over the next tile's main loop:
//
//   fetch for each parked slice | send each parked slice | fetch for the new tile's first slices
//
// So memory traffic is steady instead of coming from all SMs at once, and nothing waits for it.
#pragma once

#include "../numeric.cuh"
#include "layout.cuh"

namespace fused_wgrad::sm90 {

template <typename Tile>
class Epilogue {
  static constexpr int kBuffers = Tile::kBuffers;
  static constexpr int kParked = Tile::kSlices - kBuffers;
  static constexpr int kParkedChores = 2 * kParked;
  static constexpr int kChores = kParkedChores + kBuffers;
  static_assert(0 < kParked && kParked <= kBuffers);

  struct Strip {
    Corner corner;
    int tile;
  };

 public:
  __device__ Epilogue(typename Tile::Shared& shared, const GemmParameters& parameters, int warp,
                      int rank)
      : shared_(shared), parameters_(parameters), warp_(warp), rank_(rank) {}

  __device__ void begin_tile(const Assignment& assignment) {
    const Corner& corner = assignment.corner;
    current_ = {
        {uniform(corner.column), uniform(corner.row) + warp_ * kStripRows, uniform(corner.slab)},
        uniform(assignment.tile)};
  }

  // Called after each of a tile's `steps` steps. The last chore comes early, so that its fetch
  // lands.
  __device__ void do_chores(int step, int steps) {
    constexpr int kTurns = kChores + 3;
    while (chore_ < kChores && (chore_ + 1) * steps <= (step + 1) * kTurns) do_next_chore();
  }

  __device__ void end_tile(float (&sums)[Tile::kSlices * kSliceValues]) {
    squares_ = 0;
#pragma unroll
    for (int slice = 0; slice < kBuffers; ++slice) {
      merge(sums + slice * kSliceValues, current_, slice);
    }
    publish();
#pragma unroll
    for (int slice = 0; slice < kBuffers; ++slice) store(current_, slice, slice);
#pragma unroll
    for (int i = 0; i < kParked * kSliceValues; ++i) {
      parked_values_[i] = sums[kBuffers * kSliceValues + i];
    }
    parked_ = current_;
    chore_ = 0;
  }

  __device__ void finish() {
    while (chore_ < kParkedChores) do_next_chore();
    if (is_elected()) wait_for_stores_to_land();
  }

 private:
  __device__ void do_next_chore() {
    if (chore_ < kParked) {
      fetch(parked_, kBuffers + chore_, chore_, kBuffers - 1 - chore_);
    } else if (chore_ < kParkedChores) {
      send_parked(chore_ - kParked);
    } else {
      const int buffer = chore_ - kParkedChores;
      fetch(current_, buffer, buffer, kParked - 1 - buffer);
    }
    ++chore_;
  }

  __device__ void send_parked(int buffer) {
    // Registers cannot be indexed at run time, so each slice has its own copy of this code.
#pragma unroll
    for (int i = 0; i < kParked; ++i) {
      if (i == buffer) merge(parked_values_ + i * kSliceValues, parked_, i);
    }
    publish();
    store(parked_, kBuffers + buffer, buffer);
    if (buffer == kParked - 1) report_squares();
  }

  __device__ bool adds_old_values(const Strip& strip) const {
    return !parameters_.overwrite && strip.tile != kInScratch;
  }

  __device__ static Corner corner_of(const Strip& strip, int slice) {
    return {strip.corner.column + slice * kSliceColumns, strip.corner.row, strip.corner.slab};
  }

  // Waits until the buffer's last store has read it, `later_stores` having been issued since.
  __device__ void fetch(const Strip& strip, int slice, int buffer, int later_stores) {
    if (is_elected()) {
      wait_for_stores_except<kBuffers - 1>(later_stores);
      if (adds_old_values(strip)) {
        Barrier& fetched = shared_.fetched[warp_][buffer];
        fetched.arrive_expecting(kSliceBytes);
        tma_load(shared_.buffers[warp_][buffer], parameters_.main_grad, corner_of(strip, slice),
                 fetched);
      }
    }
    __syncwarp();
  }

  // Where this thread's accumulators 2 * pair and 2 * pair + 1 of a slice lie in a buffer.
  __device__ float2& pair_in(int buffer, int lane, int pair) {
    const int row = lane / 4 + 8 * (pair % 2);
    const int column = 8 * (pair / 2) + 2 * (lane % 4);
    const int swizzled = column * sizeof(float) ^ row % 8 * kVectorBytes;
    return reinterpret_cast<float2&>(
        shared_.buffers[warp_][buffer][row * kSwizzleBytes + swizzled]);
  }

  // Leaves the slice's new values in the buffer. Outside main_grad they are zero.
  __device__ void merge(const float* values, const Strip& strip, int buffer) {
    const bool adds = adds_old_values(strip);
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
    squares_ += even + odd;
  }

  __device__ static void publish() {
    publish_shared_writes();
    __syncwarp();
  }

  __device__ void store(const Strip& strip, int slice, int buffer) {
    if (!is_elected()) return;
    const CUtensorMap& map =
        strip.tile == kInScratch ? parameters_.split_scratch : parameters_.main_grad;
    tma_store(shared_.buffers[warp_][buffer], map, corner_of(strip, slice));
  }

  __device__ void report_squares() {
    if (parameters_.strip_squares == nullptr || parked_.tile == kInScratch) return;
    const float of_strip = warp_reduce(squares_, Sum{});
    const int slot = parked_.tile * kStripsPerTile + rank_ * kConsumerWarps + warp_;
    if (lane_index() == 0) parameters_.strip_squares[slot] = of_strip;
  }

  typename Tile::Shared& shared_;
  const GemmParameters& parameters_;
  const int warp_, rank_;

  Strip current_, parked_;
  float parked_values_[kParked * kSliceValues];
  float squares_;                // of the parked strip's slices that have left
  int chore_ = kParkedChores;    // nothing is parked before the first tile
  uint32_t fetch_parities_ = 0;  // a bit for each buffer
};

}  // namespace fused_wgrad::sm90
