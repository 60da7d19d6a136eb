// The tile scheduler: finds the tile that has a given index. Group sizes are read on the device,
// and clamped, so that no value in them can lead outside a tensor.
#pragma once
#include "gemm/tile.cuh"

// Deals the indices to the clusters round-robin. The last blocks have the least to do
// in one GEMM, so they go first in the next.
template <class Hooks>
struct StaticSchedule {
  int tile_index = (Hooks::IS_FIRST ? block_index() : block_count() - 1 - block_index()) / CLUSTER;

  WS_INLINE int next() {
    const int own = tile_index;
    tile_index += block_count() / CLUSTER;
    return own;
  }
};

// All lanes of one warp run it together, and all get the same tile.
class TileScheduler {
 public:
  // What one cluster computes. An index counts these.
  static constexpr int CLUSTER_M = TILE_M * (PAIR == Pair::share_b ? 2 : 1);
  static constexpr int CLUSTER_N = TILE_N * (PAIR == Pair::share_a ? 2 : 1);
  static constexpr int COLUMN_TILES = ceil_div(N, CLUSTER_N);

  static WS_INLINE int tiles_of(int rows) { return ceil_div(rows, CLUSTER_M) * COLUMN_TILES; }

  WS_INLINE TileScheduler(View<const int32> groups, int group_count, int m)
      : groups(groups), group_count(group_count), m(m) {}

  // The numbers that `schedule` gives must rise. `tile` holds the last result, if there was one.
  template <class Schedule>
  WS_INLINE bool next(Schedule& schedule, Tile& tile) {
    for (;;) {
      if (GROUPING != Grouping::row_ids || next_row % TILE_M == 0) {
        const int index = schedule.next();
        Span span;
        if (!find_span(index / COLUMN_TILES, span)) return false;
        tile = place(span, index - span.tiles_before * COLUMN_TILES);
        next_row = tile.first_row;
      }
      if constexpr (GROUPING == Grouping::row_ids) {
        if (!find_run(tile)) continue;
      }
      // The second block of a pair can lie past the last column. It still loads its share.
      if (PAIR == Pair::share_a && tile.first_column >= N) tile.rows = 0;
      return true;
    }
  }

 private:
  // Tiles run down a band of rows before moving right, so that the tiles in flight at one time
  // form a rough square and find their operands in the L2 cache.
  static constexpr int BAND = ceil_div(2048, CLUSTER_M);

  static_assert(GROUPING != Grouping::row_ids || PAIR != Pair::share_b,
                "a pair must skip the same tiles, so its blocks must read the same row ids");

  // Consecutive rows that share a matrix of b.
  struct Span {
    int group, first_row, rows, tiles_before;
  };

  WS_INLINE bool find_span(int row_tile, Span& span) {
    if constexpr (GROUPING == Grouping::dense || GROUPING == Grouping::row_ids) {
      span = {0, 0, m, 0};
      return row_tile < ceil_div(m, CLUSTER_M);
    } else {
      int lane;
      while ((lane = ws::popcount(ws::ballot(tiles_through <= row_tile))) == WARP_SIZE) {
        if (window + WARP_SIZE >= group_count) return false;
        advance_window();
      }
      const int rows = ws::shuffle(group_rows, lane);
      span = {window + lane, ws::shuffle(group_start, lane), rows,
              ws::shuffle(tiles_through, lane) - ceil_div(rows, CLUSTER_M)};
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
    tiles_through = ws::shuffle(tiles_through, WARP_SIZE - 1) +
                    ws::inclusive_scan(ceil_div(group_rows, CLUSTER_M));
  }

  static WS_INLINE Tile place(const Span& span, uint32 tile_index) {
    const int band = tile_index / (BAND * COLUMN_TILES);
    const uint32 in_band = tile_index % (BAND * COLUMN_TILES);
    const uint32 height = ws::min(BAND, ceil_div(span.rows, CLUSTER_M) - band * BAND);
    int row = (band * BAND + in_band % height) * CLUSTER_M;
    int column = in_band / height * CLUSTER_N;
    if constexpr (PAIR == Pair::share_b) row += rank_in_cluster() * TILE_M;
    if constexpr (PAIR == Pair::share_a) column += rank_in_cluster() * TILE_N;
    return {span.group, span.first_row + row, column, clamp(span.rows - row, 0, TILE_M)};
  }

  // The first row from `from` on whose id `matches`, or `end`. They are at most a tile apart.
  template <class Matches>
  WS_INLINE int first_row_with(int from, int end, Matches matches) const {
    int left = 0;
#pragma unroll
    for (int i = ceil_div(TILE_M, WARP_SIZE) - 1; i >= 0; --i) {
      const int row = from + i * WARP_SIZE + lane_index();
      if (row < end && matches(groups(row))) left = end - row;
    }
    return end - warp_max(left);
  }

  // Rows of several groups can share a tile's place. Each run of one id is then a tile of its own.
  WS_INLINE bool find_run(Tile& tile) {
    const int end = ws::min(next_row - next_row % TILE_M + TILE_M, m);
    const int first = first_row_with(next_row, end, [&](uint32 id) { return id < group_count; });
    next_row = 0;
    if (first == end) return false;
    const int group = groups(first);
    next_row = first_row_with(first, end, [&](int id) { return id != group; });
    tile = {group, first, tile.first_column, next_row - first};
    return true;
  }

  const View<const int32> groups;
  const int group_count;
  const int m;
  // With row ids: where the last run has ended.
  int next_row = 0;

  // The first group of the window, and this lane's group in it.
  int window = -WARP_SIZE;
  int group_start = 0;
  int group_rows = 0;
  int tiles_through = 0;
};
