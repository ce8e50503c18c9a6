// The GEMM's work for a forward pass or an input gradient, chunk by chunk. Each chunk is a slab of
// the rows' and the product's tensor maps, so no tile reaches into another.
#pragma once

#include "epilogue.cuh"

namespace fused_wgrad::sm90 {

struct ChunkParameters {
  CUtensorMap left, right, own;
  Output output;
  Schedule wide, narrow;  // of one chunk
  int wide_chunks;        // the first so many; the others have narrow tiles
  const void* bias;
  int chunks, first_chunk, first_place;
  const int* arrived;  // null where all rows are there
  int* stored;         // null where nobody waits for the product
  int* tiles_taken;    // for each chunk, in the order of work

  constexpr const Schedule& schedule_at(int position) const {
    return position < wide_chunks ? wide : narrow;
  }
};

// A tile is taken only once its chunk is there, so a cluster may stop at any time and owe nothing.
class ChunkUnits {
  static constexpr int64_t kPatienceNanoseconds = 1'000'000;

 public:
  __device__ explicit ChunkUnits(const ChunkParameters& parameters) : parameters_(parameters) {
    // Nobody starts on the last chunk while a tile of another is left.
    const int taken = uniform(load_and_acquire(parameters.tiles_taken + parameters.chunks - 1));
    position_ =
        taken >= parameters.schedule_at(parameters.chunks - 1).tiles() ? parameters.chunks : 0;
  }

  __device__ Unit take(int) {
    for (; position_ < parameters_.chunks; ++position_) {
      const int place = counted_down(parameters_.first_place);
      if (!has_arrived(place)) break;
      const int tile =
          uniform(lane_index() == 0 ? atomicAdd(parameters_.tiles_taken + position_, 1) : 0);
      const Schedule& schedule = parameters_.schedule_at(position_);
      if (tile >= schedule.tiles()) continue;
      Unit unit = schedule.unit(tile);
      unit.slab = place;
      unit.chunk = counted_down(parameters_.first_chunk);
      return unit;
    }
    return {};
  }

 private:
  __device__ int counted_down(int first) const {
    return first - position_ + (first < position_ ? parameters_.chunks : 0);
  }

  __device__ bool has_arrived(int place) {
    if (parameters_.arrived == nullptr || position_ == last_seen_) return true;
    last_seen_ = position_;
    return __all_sync(~0u, wait_until_equal(parameters_.arrived + place, 1, kPatienceNanoseconds));
  }

  const ChunkParameters& parameters_;
  int position_, last_seen_ = 0;
};

// Each of a tile's warps adds its share of the tile's columns to the chunk's signal.
constexpr int kWarpsPerTile = kClusterBlocks * kWarpgroupWarps;
static_assert(kVectorBytes / 2 % kWarpsPerTile == 0);

template <typename Tile, typename Element>
class StoreChunk : public AddToOutput<Tile, Element> {
 public:
  __device__ StoreChunk(typename Tile::Shared& shared, const ChunkParameters& parameters, int warp,
                        int first_row)
      : AddToOutput<Tile, Element>(shared, parameters, warp, first_row), parameters_(parameters) {}

  template <int kCount>
  __device__ void end(const Unit& unit, float (&sums)[kHalves][kCount]) {
    if (parameters_.bias != nullptr) add_bias(unit, sums);
    AddToOutput<Tile, Element>::end(unit, sums);
    if (parameters_.stored != nullptr && is_elected()) {
      wait_for_stores_to_land();
      order_global_transfers();
      const int columns = min(unit.columns, parameters_.output.columns - unit.column);
      add_and_release(parameters_.stored + unit.slab, columns / kWarpsPerTile);
    }
  }

 private:
  template <int kCount>
  __device__ void add_bias(const Unit& unit, float (&sums)[kHalves][kCount]) {
    const Element* bias = static_cast<const Element*>(parameters_.bias);
    const int first = unit.column + 2 * (lane_read_anew() % 4);
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const int run = i / 2, column = first + 8 * run + i % 2;
      const float addend = column < parameters_.output.columns ? float(bias[column]) : 0.0f;
#pragma unroll
      for (int row = 0; row < 2 * kHalves; ++row) {
        sums[row / 2][4 * run + 2 * (row % 2) + i % 2] += addend;
      }
    }
  }

  const ChunkParameters& parameters_;
};

template <DType kType_, typename Element, Lies kMatrix>
struct Chunks {
  static constexpr DType kType = kType_;
  static constexpr bool kRunsBesideTransfers = true;
  using Parameters = ChunkParameters;
  using Tile = TileOf<kBoxFeatures, Lies::kTermsInARow, kMatrix, 2>;
  using Units = ChunkUnits;
  using Epilogue = StoreChunk<Tile, Element>;
  using RowSums = NoRowSums;

  __device__ static Source left(const Parameters& parameters, const Unit& unit, int term, int row) {
    const bool is_own = unit.chunk == parameters.first_chunk;
    return {is_own ? &parameters.own : &parameters.left, {term, row, is_own ? 0 : unit.chunk}};
  }

  __device__ static Source right(const Parameters& parameters, const Unit&, int term, int column) {
    const bool is_transposed = kMatrix == Lies::kTermsInARow;
    return {&parameters.right, {is_transposed ? term : column, is_transposed ? column : term, 0}};
  }
};

}  // namespace fused_wgrad::sm90
