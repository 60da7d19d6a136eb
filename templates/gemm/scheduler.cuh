// Finds the tiles of a cluster's turns. Group sizes are read on the device, and clamped, so that
// no value in them can lead outside a tensor.
#pragma once
#include "gemm/tile.cuh"

// The numbers of a cluster's units, if all take one in turn. The last blocks have the least to do
// in one product, so they go first in the next.
template <class Link>
struct FixedTurns {
  int unit = (Link::IS_FIRST ? block_index() : block_count() - 1 - block_index()) / CLUSTER;

  WS_INLINE int next() {
    const int own = unit;
    unit += block_count() / CLUSTER;
    return own;
  }
};

// All lanes of one warp run it together, and all get the same tile.
class Scheduler {
 public:
  // A unit is what one cluster computes.
  static constexpr int UNIT_M = TILE_M * (PAIR == Pair::share_b ? 2 : 1);
  static constexpr int UNIT_N = TILE_N * (PAIR == Pair::share_a ? 2 : 1);
  static constexpr int COLUMN_UNITS = ceil_div(N, UNIT_N);

  static WS_INLINE int units_of(int rows) { return ceil_div(rows, UNIT_M) * COLUMN_UNITS; }

  WS_INLINE Scheduler(View<const int32> groups, int group_count, int m)
      : groups(groups), group_count(group_count), m(m) {}

  // The numbers that `turns` gives must rise.
  template <class Turns>
  WS_INLINE bool next(Turns& turns, Tile& tile) {
    for (;;) {
      const int index = turns.next();
      Span span;
      if (!find_span(index / COLUMN_UNITS, span)) return false;
      tile = place(span, index - span.units_before * COLUMN_UNITS);
      if constexpr (GROUPING == Grouping::row_ids) {
        if (!read_row_ids(tile)) continue;
      }
      // The second block of a pair can lie past the last column. It still loads its share.
      if (PAIR == Pair::share_a && tile.first_column >= N) tile.rows = 0;
      return true;
    }
  }

 private:
  // Units run down a band of rows before moving right, so that the tiles in flight at one time
  // form a rough square and find their operands in the L2 cache.
  static constexpr int BAND = ceil_div(2048, UNIT_M);

  static_assert(GROUPING != Grouping::row_ids || 128 % TILE_M == 0,
                "with row ids groups start every 128 rows, which a tile must not cross");
  static_assert(GROUPING != Grouping::row_ids || PAIR != Pair::share_b,
                "a pair must skip the same tiles, so its blocks must read the same row ids");

  // Consecutive rows that share a matrix of b.
  struct Span {
    int group, first_row, rows, units_before;
  };

  WS_INLINE bool find_span(int row_unit, Span& span) {
    if constexpr (GROUPING == Grouping::dense || GROUPING == Grouping::row_ids) {
      span = {0, 0, m, 0};
      return row_unit < ceil_div(m, UNIT_M);
    } else {
      int lane;
      while ((lane = count_lanes(lanes_where(units_through <= row_unit))) == WARP_SIZE) {
        if (window + WARP_SIZE >= group_count) return false;
        advance_window();
      }
      const int rows = from_lane(group_rows, lane);
      span = {window + lane, from_lane(group_start, lane), rows,
              from_lane(units_through, lane) - ceil_div(rows, UNIT_M)};
      return true;
    }
  }

  // Each lane takes one of the next WARP_SIZE groups.
  WS_INLINE void advance_window() {
    window += WARP_SIZE;
    const int ahead = lane_index() * WARP_SIZE;
    if (window == 0 && ahead < group_count) prefetch(&groups(ahead));

    const int group = window + lane_index();
    group_start = group_rows = 0;
    if (group < group_count) {
      if (GROUPING == Grouping::ends && group > 0) group_start = clamp(groups(group - 1), 0, m);
      group_rows = clamp(groups(group), group_start, m) - group_start;
    }
    units_through =
        from_lane(units_through, WARP_SIZE - 1) + running_sum(ceil_div(group_rows, UNIT_M));
  }

  static WS_INLINE Tile place(const Span& span, uint32 unit) {
    const int band = unit / (BAND * COLUMN_UNITS);
    const uint32 in_band = unit % (BAND * COLUMN_UNITS);
    const uint32 height = lesser(BAND, ceil_div(span.rows, UNIT_M) - band * BAND);
    int row = (band * BAND + in_band % height) * UNIT_M;
    int column = in_band / height * UNIT_N;
    if constexpr (PAIR == Pair::share_b) row += rank_in_cluster() * TILE_M;
    if constexpr (PAIR == Pair::share_a) column += rank_in_cluster() * TILE_N;
    return {span.group, span.first_row + row, column, clamp(span.rows - row, 0, TILE_M)};
  }

  // The first row names the tile's group, and the tile ends with that group's last row in it.
  WS_INLINE bool read_row_ids(Tile& tile) const {
    tile.group = groups(tile.first_row);
    int end = 0;
#pragma unroll
    for (int i = 0; i < ceil_div(TILE_M, WARP_SIZE); ++i) {
      const int row = i * WARP_SIZE + lane_index();
      if (row < tile.rows && groups(tile.first_row + row) == tile.group) end = row + 1;
    }
    tile.rows = warp_max(end);
    return tile.group >= 0 && tile.group < group_count;
  }

  const View<const int32> groups;
  const int group_count;
  const int m;

  // The first group of the window, and this lane's group in it.
  int window = -WARP_SIZE;
  int group_start = 0;
  int group_rows = 0;
  int units_through = 0;
};
