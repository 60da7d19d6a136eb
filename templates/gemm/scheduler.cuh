// The tile scheduler: finds the tile that has a given index. Group sizes are read on the device,
// and clamped, so that no value in them can lead outside a tensor.
#pragma once
#include "gemm/tile.cuh"

// AMD deals consecutive blocks to its chiplets in turn, and each has its own L2 cache. High tiles
// share their operands with their neighbours, so one chiplet's blocks get consecutive numbers. Low
// ones need the bandwidth of all chiplets, even if they are few.
WS_INLINE int block_number(int blocks) {
  constexpr uint32 COUNT = TILE_M >= 128 ? CHIPLETS : 1;
  const uint32 chiplet = block_index() % COUNT;
  return chiplet * (blocks / COUNT) + ws::min(chiplet, blocks % COUNT) + block_index() / COUNT;
}

// Deals the indices to the clusters round-robin. The last blocks have the least to do
// in one GEMM, so they go first in the next.
template <class Hooks>
struct StaticSchedule {
  const Hooks& hooks;
  int tile_index = (Hooks::IS_FIRST ? block_number(hooks.blocks())
                                    : hooks.blocks() - 1 - block_number(hooks.blocks())) /
                   CLUSTER;

  WS_INLINE int next() {
    const int own = tile_index;
    tile_index += hooks.blocks() / CLUSTER;
    return own;
  }
};

struct GroupTable {
  // The ends, counts or row ids.
  View<const int32> entries;
  int length;
  // Null, or the group of each end. Leaving out the empty groups shortens the search for a tile.
  const int32* ids;
  int group_count;
};

// All lanes of one warp run it together, and all get the same tile.
class TileScheduler {
 public:
  // What one cluster computes. An index counts these.
  static constexpr int CLUSTER_HEIGHT = PAIR == Pair::share_b ? 2 : 1;
  static constexpr int CLUSTER_M = TILE_M * CLUSTER_HEIGHT;
  static constexpr int CLUSTER_N = TILE_N * (PAIR == Pair::share_a ? 2 : 1);
  static constexpr int COLUMN_TILES = ceil_div(N, CLUSTER_N);

  static WS_INLINE int tiles_of(int rows) { return ceil_div(rows, CLUSTER_M) * COLUMN_TILES; }

  // The flexible tiles of a dense GEMM are `tile_rows` high, which the host fits to the waves.
  WS_INLINE TileScheduler(const GroupTable& table, int m, int tile_rows)
      : groups(table.entries),
        table(table),
        m(m),
        cluster_rows(IS_FLEXIBLE && GROUPING == Grouping::dense ? tile_rows * CLUSTER_HEIGHT
                                                                : CLUSTER_M) {}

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
        if (tile.first_column >= N) tile.rows = 0;
      }
      return true;
    }
  }

 private:
  // Tiles run down a band of rows before moving right, so that the tiles in flight at one time
  // form a rough square and find their operands in the L2 cache.
  static constexpr int BAND = ceil_div(2048, CLUSTER_M);

  // A user's epilogue may read what the result replaces, so each place must be worked out once.
  // clang-format off
  static constexpr bool MAY_OVERLAP = USES_TMA{{#if epilogue}} && false{{/if}};
  // clang-format on

  // Scale blocks and 16-byte stores must stay aligned, and each run of row ids finds its own rows.
  static constexpr bool MOVES_COLUMNS =
      MAY_OVERLAP && N > TILE_N&& N % TILE_N != 0 && !IS_PACKED && !WRITES_SCALES &&
      GROUPING != Grouping::row_ids &&
      N % power_of_two_factor(TILE_N, B_BLOCK_ROWS > 1 ? SCALE_BLOCK : 16) == 0;

  static_assert(GROUPING != Grouping::row_ids || PAIR != Pair::share_b,
                "a pair must skip the same tiles, so its blocks must read the same row ids");

  // Consecutive rows that share a matrix of b.
  struct Span {
    int group, first_row, rows, tiles_before;
  };

  WS_INLINE bool find_span(int row_tile, Span& span) {
    if constexpr (GROUPING == Grouping::dense || GROUPING == Grouping::row_ids) {
      span = {0, 0, m, 0};
      return row_tile < ceil_div(m, cluster_rows);
    } else {
      int lane;
      while ((lane = ws::popcount(ws::ballot(tiles_through <= row_tile))) == WARP_SIZE) {
        if (window + WARP_SIZE >= table.length) return false;
        advance_window();
      }
      const int rows = ws::shuffle(group_rows, lane);
      span = {ws::shuffle(group_id, lane), ws::shuffle(group_start, lane), rows,
              ws::shuffle(tiles_through, lane) - ceil_div(rows, CLUSTER_M)};
      return true;
    }
  }

  // Each lane takes one of the next WARP_SIZE groups.
  WS_INLINE void advance_window() {
    window += WARP_SIZE;
    const int ahead = lane_index() * WARP_SIZE;
    if (window == 0 && ahead < table.length) {
      prefetch(&groups(ahead));
      if (table.ids) prefetch(table.ids + ahead);
    }

    const int entry = window + lane_index();
    group_start = group_rows = 0;
    if (entry < table.length) {
      group_id = table.ids ? ws::clamp(table.ids[entry], 0, table.group_count - 1) : entry;
      if (GROUPING == Grouping::ends && entry > 0) group_start = ws::clamp(groups(entry - 1), 0, m);
      group_rows = ws::clamp(groups(entry), group_start, m) - group_start;
    }
    tiles_through = ws::shuffle(tiles_through, WARP_SIZE - 1) +
                    ws::inclusive_scan(ceil_div(group_rows, CLUSTER_M));
  }

  WS_INLINE Tile place(const Span& span, uint32 tile_index) const {
    const uint32 row_tiles = ceil_div(span.rows, cluster_rows);
    const int band = tile_index / (BAND * COLUMN_TILES);
    const uint32 in_band = tile_index % (BAND * COLUMN_TILES);
    const uint32 band_tiles = ws::min(BAND, row_tiles - band * BAND);
    // Flexible tiles share out a group's rows evenly: a small last one would load as many weights.
    int height = cluster_rows / CLUSTER_HEIGHT;
    if constexpr (IS_FLEXIBLE && (GROUPING == Grouping::ends || GROUPING == Grouping::masked))
      height = ((span.rows - 1u) / (row_tiles * CLUSTER_HEIGHT * ROW_STEP) + 1) * ROW_STEP;

    int row = (band * BAND + in_band % band_tiles) * CLUSTER_HEIGHT * height;
    int column = in_band / band_tiles * CLUSTER_N;
    if constexpr (PAIR == Pair::share_b) row += rank_in_cluster() * height;
    if constexpr (PAIR == Pair::share_a) column += rank_in_cluster() * TILE_N;

    // TMA takes several times as long over a row outside the tensor as over one inside. So a tile
    // at the edge moves back, and writes the same bits as its neighbour where they overlap.
    const bool has_rows = row < span.rows && column < N;
    if constexpr (MAY_OVERLAP && GROUPING == Grouping::dense)
      row = ws::clamp(ceil_div(m, 4) * 4 - height, 0, row);
    if constexpr (MOVES_COLUMNS) column = ws::min(column, N - TILE_N);
    // The second block of a pair can lie past the edge. It still loads its share.
    const int rows = has_rows ? ws::min(span.rows - row, height) : 0;
    return {span.group, span.first_row + row, column, rows};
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
    const int first =
        first_row_with(next_row, end, [&](uint32 id) { return id < table.group_count; });
    next_row = 0;
    if (first == end) return false;
    const int group = groups(first);
    next_row = first_row_with(first, end, [&](int id) { return id != group; });
    tile = {group, first, tile.first_column, next_row - first};
    return true;
  }

  const View<const int32> groups;
  const GroupTable table;
  const int m;
  const int cluster_rows;
  // With row ids: where the last run has ended.
  int next_row = 0;

  // The first entry of the window, and this lane's group in it.
  int window = -WARP_SIZE;
  int group_id = 0;
  int group_start = 0;
  int group_rows = 0;
  int tiles_through = 0;
};
