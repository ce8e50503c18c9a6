// How one warp's strip of a finished tile reaches memory while the tensor cores go on to the next.
//
// A strip is cut into slices of 16 x 32. A slice leaves through one of the warp's own buffers: TMA
// fetches the old gradient into it, the warp adds and squares, and TMA stores it. When a tile ends,
// its first slices are added at once, their old values being there already, and the rest are parked
// in spare registers. The next tile's main loop is then divided into turns. In each, the warp sends
// one slice, and refills the buffer that it sent in the turn before: for a parked slice if one
// still needs it, and else for the new tile.
//
// So memory traffic is steady instead of coming from all SMs at once, and nothing waits for it.
#pragma once

#include "../numeric.cuh"
#include "layout.cuh"

namespace fused_wgrad::sm90 {

template <typename Tile>
class Epilogue {
  static constexpr int kBuffers = Tile::kBuffers;
  static constexpr int kSlices = Tile::kSlices;
  static constexpr int kParked = kSlices - kBuffers;
  static constexpr int kTurns = kSlices + 1;
  static_assert(0 < kParked && kParked <= kBuffers);

  struct Strip {
    Corner corner;
    int tile;
    bool changes;
  };

 public:
  __device__ Epilogue(typename Tile::Shared& shared, const GemmParameters& parameters, int warp,
                      int rank)
      : shared_(shared), parameters_(parameters), warp_(warp), rank_(rank) {}

  __device__ void begin_tile(const Assignment& assignment) {
    const Corner& corner = assignment.corner;
    current_ = {
        {uniform(corner.column), uniform(corner.row) + warp_ * kStripRows, uniform(corner.slab)},
        uniform(assignment.tile),
        parameters_.overwrite || uniform(assignment.has_tokens)};
  }

  // Called after each of a tile's `steps` steps. The last turn comes early, so that its fetch
  // lands.
  __device__ void do_chores(int step, int steps) {
    // The warpgroups are half a turn apart, so that one keeps the tensor cores busy.
    const int lag = warp_ * kStripRows / kMmaRows;
    constexpr int kHalfTurns = 2 * (kTurns + 1);
    while (turn_ < kTurns && (2 * turn_ + lag) * steps < (step + 1) * kHalfTurns) take_turn(true);
  }

  __device__ void end_tile(float (&sums)[kSlices * kSliceValues]) {
    squares_ = 0;
#pragma unroll
    for (int slice = 0; slice < kBuffers; ++slice) {
      merge(sums + slice * kSliceValues, current_, slice);
    }
    publish();
#pragma unroll
    for (int i = 0; i < kParked * kSliceValues; ++i) {
      parked_values_[i] = sums[kBuffers * kSliceValues + i];
    }
    parked_ = current_;
    turn_ = 0;
  }

  __device__ void finish() {
    while (has_parked() && turn_ < kSlices) take_turn(false);
    if (is_elected()) wait_for_stores_to_land();
  }

 private:
  static constexpr int kNoTile = kInScratch - 1;

  __device__ bool has_parked() const { return parked_.tile != kNoTile; }

  __device__ void take_turn(bool has_current) {
    const int sent = turn_ - 1;
    if (turn_ < kSlices && has_parked()) send(turn_);
    if (sent >= kParked) {
      if (has_current) fetch(current_, sent % kBuffers);
    } else if (sent >= 0) {
      fetch(parked_, sent + kBuffers);
    }
    ++turn_;
  }

  __device__ void send(int slice) {
    if (slice >= kBuffers) {
      // Registers cannot be indexed at run time, so each slice has its own copy of this code.
#pragma unroll
      for (int i = 0; i < kParked; ++i) {
        if (kBuffers + i == slice) merge(parked_values_ + i * kSliceValues, parked_, i);
      }
      publish();
    }
    store(parked_, slice);
    if (slice == kSlices - 1) report_squares();
  }

  __device__ bool adds_old_values(const Strip& strip) const {
    return !parameters_.overwrite && strip.tile != kInScratch;
  }

  __device__ static Corner corner_of(const Strip& strip, int slice) {
    return {strip.corner.column + slice * kSliceColumns, strip.corner.row, strip.corner.slab};
  }

  // Waits until the previous turn's store has read the buffer.
  __device__ void fetch(const Strip& strip, int slice) {
    if (is_elected()) {
      turn_ < kSlices ? wait_for_stores_except<1>() : wait_for_stores_except<0>();
      if (adds_old_values(strip)) {
        Barrier& fetched = shared_.fetched[warp_][slice % kBuffers];
        fetched.arrive_expecting(kSliceBytes);
        tma_load(shared_.buffers[warp_][slice % kBuffers], parameters_.main_grad,
                 corner_of(strip, slice), fetched, Keep::kBriefly);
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

  __device__ void store(const Strip& strip, int slice) {
    if (!is_elected()) return;
    if (!strip.changes) return skip_store();
    const bool in_scratch = strip.tile == kInScratch;
    tma_store(shared_.buffers[warp_][slice % kBuffers],
              in_scratch ? parameters_.split_scratch : parameters_.main_grad,
              corner_of(strip, slice), in_scratch ? Keep::kNormally : Keep::kBriefly);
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

  Strip current_, parked_{{}, kNoTile};
  float parked_values_[kParked * kSliceValues];
  float squares_;                // of the parked strip's slices that have left
  int turn_ = kParked + 1;       // the first tile needs only the turns that fetch for it
  uint32_t fetch_parities_ = 0;  // a bit for each buffer
};

}  // namespace fused_wgrad::sm90
