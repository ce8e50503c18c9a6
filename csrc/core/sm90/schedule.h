// What there is to compute, as a list of units. A unit is a tile of the gradient and a range of
// tokens, and a cluster of two blocks takes one at a time. The parts of one tile stand in the list
// in the order in which they are added to main_grad, so the bits do not depend on who takes which.
#pragma once

#include "../types.h"

namespace fused_wgrad::sm90 {

constexpr int kClusterBlocks = 2;
constexpr int kBlockRows = 128;
constexpr int kTileRows = kClusterBlocks * kBlockRows;
constexpr int kWideColumns = 192, kNarrowColumns = 128;
constexpr int kStripRows = 16;  // one warp's share of an instruction's rows
constexpr int kStripsPerTile = kTileRows / kStripRows;
constexpr int kSplitGrain = 64;  // parts are whole multiples of this many tokens
constexpr int kBandTiles = 8;    // about the square root of the number of clusters

struct Range {
  int begin, end;

  constexpr int size() const { return end - begin; }
  constexpr int grains() const { return (size() + kSplitGrain - 1) / kSplitGrain; }

  constexpr Range in_grains(int first, int count) const {
    const int last = begin + (first + count) * kSplitGrain;
    return {begin + first * kSplitGrain, last < end ? last : end};
  }

  // Part `index` of `parts` nearly equal ones.
  constexpr Range part(int index, int parts) const {
    const int each = grains() / parts, longer = grains() % parts;
    return in_grains(index * each + (index < longer ? index : longer), each + (index < longer));
  }

  // Piece `index` of a half, a quarter, ..., and what is left.
  constexpr Range piece(int index, int pieces) const {
    const int left = grains() >> index;
    return in_grains(grains() - left, index + 1 < pieces ? left - left / 2 : left);
  }
};

// One token range of one group, for all of that group's tiles.
struct Job {
  int group;
  int slab;  // where the group's gradient is in main_grad's tensor map
  Range tokens;
  int part, parts;
};

// Made on the device, where the groups' sizes are.
struct GroupPlan {
  static constexpr int kMostGroups = 1024;
  static constexpr int kMostParts = 256;
  int job_count;
  Job jobs[kMostGroups + kMostParts];
};

struct alignas(kVectorBytes) Unit {
  int columns;  // zero when the list has ended
  int tile;     // counted over all groups
  int column_tile;
  int column, row, slab;  // in the output
  int chunk;              // of the left operand, where that comes in chunks
  Range terms;            // of each sum: for a weight gradient, tokens
  int part;               // how many of this tile come before it
  int is_last;            // of its tile
  int is_followed_soon;   // by the tile's next part
};

struct Schedule {
  int row_tiles, column_tiles;
  int wide_tiles;  // of each row of tiles; the rest are narrow
  // A dense layer's tiles are all visited once for each of `passes` parts of the tokens. In the
  // last pass, the last `tail_tiles` are cut in `pieces`, so that all clusters end at about one
  // time.
  int terms, passes, tail_tiles, pieces;
  const GroupPlan* groups;  // null for a dense layer

  constexpr int tiles() const { return row_tiles * column_tiles; }

  constexpr int units() const {
    return groups ? groups->job_count * tiles() : passes * tiles() + (pieces - 1) * tail_tiles;
  }

  // Tiles snake through bands of rows, so that those in progress share their operands in L2.
  constexpr Unit whole_tile(int tile) const {
    const int band = tile / (kBandTiles * column_tiles),
              within = tile % (kBandTiles * column_tiles);
    const int rows_left = row_tiles - band * kBandTiles;
    const int rows = rows_left < kBandTiles ? rows_left : kBandTiles;
    // The last band runs forwards, and so ends on the narrow tiles.
    const bool is_backwards = (rows_left - 1) / kBandTiles % 2;
    Unit unit{};
    unit.tile = tile;
    unit.column_tile = is_backwards ? column_tiles - 1 - within / rows : within / rows;
    const int narrow_before = unit.column_tile > wide_tiles ? unit.column_tile - wide_tiles : 0;
    unit.columns = unit.column_tile < wide_tiles ? kWideColumns : kNarrowColumns;
    unit.column = unit.column_tile * kWideColumns - narrow_before * (kWideColumns - kNarrowColumns);
    unit.row = (band * kBandTiles + within % rows) * kTileRows;
    return unit;
  }

  constexpr Unit unit(int index) const { return groups ? of_group(index) : of_layer(index); }

 private:
  constexpr Unit of_group(int index) const {
    const Job job = groups->jobs[index / tiles()];
    Unit unit = whole_tile(index % tiles());
    unit.tile += job.group * tiles();
    unit.slab = job.slab;
    unit.terms = job.tokens;
    unit.part = job.part;
    unit.is_last = job.part + 1 == job.parts;
    return unit;
  }

  constexpr Unit of_layer(int index) const {
    const int in_tail = index - (passes * tiles() - tail_tiles);
    const bool is_cut = in_tail >= 0;
    const int pass = is_cut ? passes - 1 : index / tiles();
    const int piece = is_cut ? in_tail / tail_tiles : 0;
    Unit unit = whole_tile(index - pass * tiles() - piece * tail_tiles);
    unit.terms = Range{0, terms}.part(pass, passes).piece(piece, is_cut ? pieces : 1);
    unit.part = pass + piece;
    unit.is_last = is_cut ? piece + 1 == pieces : pass + 1 == passes;
    unit.is_followed_soon = !unit.is_last && (is_cut || tiles() <= kBandTiles * kBandTiles);
    return unit;
  }
};

}  // namespace fused_wgrad::sm90
