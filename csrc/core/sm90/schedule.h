// Who computes what. The unit of work is (group, tile, token range), and a cluster of two blocks
// takes one unit at a time. A unit that covers only part of its tile's tokens goes to a slab of
// scratch, and a later kernel adds the slabs in order.
#pragma once

#include "../types.h"

namespace fused_wgrad::sm90 {

constexpr int kClusterBlocks = 2;
constexpr int kBlockRows = 128;
constexpr int kTileRows = kClusterBlocks * kBlockRows;
constexpr int kStripRows = 16;  // one warp's share of an instruction's rows
constexpr int kStripsPerTile = kTileRows / kStripRows;
constexpr int kSplitGrain = 64;  // parts are whole multiples of this many tokens
constexpr int kBandTiles = 8;    // about the square root of the number of clusters
constexpr int kNotSplit = -1;

struct TokenRange {
  int begin, end;

  // Part `index` of `parts` nearly equal ones.
  constexpr TokenRange part(int index, int parts) const {
    const int grains = (end - begin + kSplitGrain - 1) / kSplitGrain;
    const int each = grains / parts, longer = grains % parts;
    const int first = index * each + (index < longer ? index : longer);
    const int last = begin + (first + each + (index < longer)) * kSplitGrain;
    return {begin + first * kSplitGrain, last < end ? last : end};
  }
};

// One token range of one group, for all of that group's tiles.
struct Job {
  int group;
  int slab;  // where the group's gradient is in main_grad's tensor map
  TokenRange tokens;
  int part;  // counted over all split groups, or kNotSplit
};

struct SplitGroup {
  int group, slab, first_part, parts;
};

// Made on the device, where the groups' sizes are.
struct GroupPlan {
  static constexpr int kMostGroups = 1024;
  static constexpr int kMostParts = 256;
  int job_count, split_count;
  Job jobs[kMostGroups + kMostParts];
  SplitGroup splits[kMostParts];
};

struct TileCorner {
  int row, column;
};

struct Unit {
  int tile;  // counted over all groups
  TileCorner corner;
  int slab;
  TokenRange tokens;
  int scratch_slab;  // or kNotSplit
  int part;          // of a dense layer's tile
};

// A tile whose parts lie in scratch slabs first_slab, first_slab + slab_stride, ...
struct SplitTile {
  int tile;
  TileCorner corner;
  int slab;
  int first_slab, slab_stride, parts;
};

struct Schedule {
  int row_tiles, column_tiles, tile_columns;
  // A dense layer's first `whole_tiles` tiles take all tokens, and each later one is cut in
  // `parts`.
  int tokens, whole_tiles, parts;
  const GroupPlan* groups;  // null for a dense layer

  constexpr int tiles() const { return row_tiles * column_tiles; }
  constexpr int tail_tiles() const { return tiles() - whole_tiles; }

  constexpr int units() const {
    return groups ? groups->job_count * tiles() : whole_tiles + tail_tiles() * parts;
  }

  constexpr int split_tiles() const {
    return groups ? groups->split_count * tiles() : tail_tiles();
  }

  // Tiles snake through bands of rows, so that those in progress share their operands in L2.
  constexpr TileCorner corner_of(int tile) const {
    const int band_index = tile / (kBandTiles * column_tiles),
              within = tile % (kBandTiles * column_tiles);
    const int rows_left = row_tiles - band_index * kBandTiles,
              rows = rows_left < kBandTiles ? rows_left : kBandTiles;
    const int column = band_index % 2 ? column_tiles - 1 - within / rows : within / rows;
    return {(band_index * kBandTiles + within % rows) * kTileRows, column * tile_columns};
  }

  constexpr Unit unit(int index) const {
    if (groups) {
      const Job job = groups->jobs[index / tiles()];
      const int tile = index % tiles();
      const int scratch_slab = job.part == kNotSplit ? kNotSplit : job.part * tiles() + tile;
      return {job.group * tiles() + tile, corner_of(tile), job.slab, job.tokens, scratch_slab, 0};
    }
    const TokenRange all{0, tokens};
    if (index < whole_tiles) return {index, corner_of(index), 0, all, kNotSplit, 0};
    const int scratch_slab = index - whole_tiles;
    const int tile = whole_tiles + scratch_slab % tail_tiles(), part = scratch_slab / tail_tiles();
    return {tile, corner_of(tile), 0, all.part(part, parts), scratch_slab, part};
  }

  constexpr SplitTile split_tile(int index) const {
    if (groups) {
      const SplitGroup split = groups->splits[index / tiles()];
      const int tile = index % tiles();
      return {split.group * tiles() + tile,      corner_of(tile), split.slab,
              split.first_part * tiles() + tile, tiles(),         split.parts};
    }
    return {whole_tiles + index, corner_of(whole_tiles + index), 0, index, tail_tiles(), parts};
  }
};

}  // namespace fused_wgrad::sm90
