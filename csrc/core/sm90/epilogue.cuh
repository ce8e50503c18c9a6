// How one warp's rows of a finished unit reach the output, while the other warpgroup multiplies.
//
// The warp has a strip of 16 rows in each half of the tile, and cuts them into slices of 128 bytes
// a row. A slice leaves through one of the warp's own buffers, in one of three ways:
//   - TMA stores the buffer, where the output is overwritten;
//   - TMA adds the buffer to the output, in L2;
//   - TMA fetches the old values into the buffer, the warp adds, and TMA stores it. The first
//   slices
//     are fetched before the main loop, and each later one as soon as its buffer is free.
#pragma once

#include <type_traits>

#include "../numeric.cuh"
#include "layout.cuh"

namespace fused_wgrad::sm90 {

struct Output {
  CUtensorMap map;
  int rows, columns;  // of a slab
  bool overwrite;
  int* parts_added;      // zero at first: [tile][strip]; needed where a tile has several parts
  float* strip_squares;  // optional: [tile][strip]
};

template <typename Tile, typename Element>
class AddToOutput {
  static constexpr int kBuffers = Tile::kBuffers;
  // Where memory limits the kernel, L2's additions miss the cache more slowly than fetches do.
  static constexpr int kLeastTermsToAddInL2 = 3072;
  static constexpr int kSliceColumns = kSwizzleBytes / sizeof(Element);
  static constexpr int kSliceValues = kStripRows * kSliceColumns / gpu::kWarpSize;  // in a thread
  static constexpr bool kIsFloat = std::is_same_v<Element, float>;
  static_assert(kBuffers <= kHalves * kNarrowColumns / kSliceColumns);

  struct alignas(2 * sizeof(Element)) Pair {
    Element left, right;
  };

 public:
  template <typename Parameters>
  __device__ AddToOutput(typename Tile::Shared& shared, const Parameters& parameters, int warp,
                         int first_row)
      : shared_(shared), output_(parameters.output), warp_(warp), first_row_(first_row) {}

  __device__ void begin(const Unit& unit) {
    if (is_elected()) {
      wait_for_stores_except<0>();
      if (unit.part == 0) fetch_first_slices(unit);
    }
    __syncwarp();
  }

  // Each earlier part has been taken by a cluster that is running, so the wait ends.
  __device__ void wait_for_earlier_parts(const Unit& unit) {
    if (uniform(unit.part) == 0) return;
    wait_until_equal(parts_added(unit), unit.part);
    __syncwarp();
    if (is_elected()) {
      order_global_transfers();
      fetch_first_slices(unit);
    }
    __syncwarp();
  }

  template <int kCount>
  __device__ void end(const Unit& unit, const float (&sums)[kHalves][kCount]) {
    constexpr int kSlicesInStrip = kCount / kSliceValues, kSlices = kHalves * kSlicesInStrip;
    const bool fetched = uniform(fetches(unit));
    float squares[2] = {};  // of this thread's two rows
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      const int within = slice % kSlicesInStrip, half = slice / kSlicesInStrip;
      const int columns_left = output_.columns - unit.column - within * kSliceColumns;
      update(sums[half] + within * kSliceValues, slice % kBuffers, fetched, columns_left, squares);
      publish_shared_writes();
      __syncwarp();
      if (is_elected()) {
        store(unit, slice, kSlicesInStrip, fetched);
        if (fetched && slice > 0 && slice - 1 + kBuffers < kSlices) {
          wait_for_stores_except<1>();
          fetch(unit, slice - 1 + kBuffers, kSlicesInStrip);
        } else if (!fetched && slice + 1 < kSlices) {
          wait_for_stores_except<kBuffers - 1>();
        }
      }
      __syncwarp();
      if (within == kSlicesInStrip - 1) report(unit, squares, half);
    }
    if (!unit.is_last && is_elected()) {
      wait_for_stores_to_land();
      order_global_transfers();
      store_and_release(parts_added(unit), unit.part + 1);
    }
  }

  __device__ void finish() {
    if (is_elected()) wait_for_stores_to_land();
  }

 private:
  __device__ bool adds(const Unit& unit) const { return !output_.overwrite || unit.part > 0; }

  __device__ bool measures(const Unit& unit) const {
    return kIsFloat && output_.strip_squares != nullptr && unit.is_last;
  }

  __device__ bool fetches(const Unit& unit) const {
    const bool is_short = unit.part == 0 && unit.terms.size() < kLeastTermsToAddInL2;
    return adds(unit) && (!kIsFloat || measures(unit) || is_short);
  }

  __device__ int* parts_added(const Unit& unit) const {
    return output_.parts_added + int64_t{unit.tile} * kStripsPerTile + first_row_ / kStripRows;
  }

  __device__ Corner corner_of(const Unit& unit, int slice, int slices_in_strip) const {
    return {unit.column + slice % slices_in_strip * kSliceColumns,
            unit.row + first_row_ + slice / slices_in_strip * kMmaRows, unit.slab};
  }

  __device__ void fetch_first_slices(const Unit& unit) {
    if (!fetches(unit)) return;
#pragma unroll
    for (int slice = 0; slice < kBuffers; ++slice) {
      const bool is_wide = unit.columns == kWideColumns;
      is_wide ? fetch(unit, slice, kWideColumns / kSliceColumns)
              : fetch(unit, slice, kNarrowColumns / kSliceColumns);
    }
  }

  __device__ void fetch(const Unit& unit, int slice, int slices_in_strip) {
    Barrier& fetched = shared_.fetched[warp_][slice % kBuffers];
    fetched.arrive_expecting(kSliceBytes);
    tma_load(shared_.buffers[warp_][slice % kBuffers], output_.map,
             corner_of(unit, slice, slices_in_strip), fetched, Keep::kBriefly);
  }

  __device__ void store(const Unit& unit, int slice, int slices_in_strip, bool fetched) {
    // An empty group is visited only to be zeroed, or to be measured.
    if (adds(unit) && unit.terms.size() == 0) return;
    const char* buffer = shared_.buffers[warp_][slice % kBuffers];
    const Corner corner = corner_of(unit, slice, slices_in_strip);
    const Keep keep = unit.is_followed_soon ? Keep::kNormally : Keep::kBriefly;
    if (kIsFloat && adds(unit) && !fetched) {
      tma_add(buffer, output_.map, corner, keep);
    } else {
      tma_store(buffer, output_.map, corner, keep);
    }
  }

  __device__ static int column_of(int lane, int pair) { return 8 * (pair / 2) + 2 * (lane % 4); }

  // Where this thread's accumulators 2 * pair and 2 * pair + 1 of a slice lie in a buffer.
  __device__ Pair& pair_in(int buffer, int lane, int pair) {
    const int row = lane / 4 + 8 * (pair % 2);
    const int swizzled = column_of(lane, pair) * sizeof(Element) ^ row % 8 * kVectorBytes;
    return reinterpret_cast<Pair&>(shared_.buffers[warp_][buffer][row * kSwizzleBytes + swizzled]);
  }

  // Leaves in the buffer the slice's sums, plus the old values if those were fetched.
  __device__ void update(const float* sums, int buffer, bool fetched, int columns_left,
                         float (&squares)[2]) {
    if (fetched) {
      shared_.fetched[warp_][buffer].wait(fetch_parities_ >> buffer & 1);
      fetch_parities_ ^= 1 << buffer;
    }
    const int lane = lane_read_anew();
    constexpr int kPairsAtOnce = 4;  // hides the latency of loads, within the registers left
#pragma unroll
    for (int first = 0; first < kSliceValues / 2; first += kPairsAtOnce) {
      Pair old[kPairsAtOnce];
#pragma unroll
      for (int i = 0; i < kPairsAtOnce; ++i) {
        old[i] = fetched ? pair_in(buffer, lane, first + i) : Pair{Element(0.0f), Element(0.0f)};
      }
#pragma unroll
      for (int i = 0; i < kPairsAtOnce; ++i) {
        const int pair = first + i;
        const float left = static_cast<float>(old[i].left) + sums[2 * pair];
        const float right = static_cast<float>(old[i].right) + sums[2 * pair + 1];
        pair_in(buffer, lane, pair) = {Element(left), Element(right)};
        // Outside the output, an infinite operand times the zeros that pad the other is NaN.
        if (kIsFloat && column_of(lane, pair) < columns_left) {
          squares[pair % 2] = fmaf(left, left, fmaf(right, right, squares[pair % 2]));
        }
      }
    }
  }

  __device__ void report(const Unit& unit, float (&squares)[2], int half) {
    if (!measures(unit)) return;
    const int row = first_row_ + half * kMmaRows;
    const int rows_left = output_.rows - unit.row - row - lane_read_anew() / 4;
    const float mine = (rows_left > 0 ? squares[0] : 0) + (rows_left > 8 ? squares[1] : 0);
    const float of_strip = warp_reduce(mine, Sum{});
    if (lane_index() == 0) {
      output_.strip_squares[int64_t{unit.tile} * kStripsPerTile + row / kStripRows] = of_strip;
    }
    squares[0] = squares[1] = 0;
  }

  typename Tile::Shared& shared_;
  const Output& output_;
  const int warp_, first_row_;
  uint32_t fetch_parities_ = 0;  // a bit for each buffer
};

}  // namespace fused_wgrad::sm90
