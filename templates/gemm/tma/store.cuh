// Takes a finished tile to global memory through a staging area, one part of it for each team.
// Whole boxes of rows leave by tensor copy, under the next tile's multiplications. The other rows,
// and outputs that are not 16-byte aligned, are copied by the threads.
#pragma once
#include "gemm/staging.cuh"
#include "gemm/tma/pipeline.cuh"

struct Store {
  const TensorMap& map;
  const View<Out>& out;
  // Whether rows start and end on 16-byte boundaries. If not, `map` is not set.
  bool is_aligned;

  // All consumer threads call this before a tile is multiplied.
  template <class Hooks>
  static WS_INLINE void prepare(const Tile& tile, Hooks& hooks) {
    hooks.begin_tile(tile, [] {
      complete();
      sync_warp();
      sync_threads<CONSUMER_THREADS>(TILES_WRITTEN);
    });
  }

  template <class Hooks>
  WS_INLINE void write(Finished& acc, const Tile& tile, uint8* all_staging,
                       const Hooks& hooks) const {
    const Area staging{all_staging + acc.team() * (STAGING_BYTES / Finished::TEAMS)};
#pragma unroll
    for (int pass = 0; pass < STORE_PASSES; ++pass) {
      // A pass takes the next part of the instruction's N side.
      const int skipped = SWAPPED ? pass * ROWS : 0;
      const int rows = ws::min(Finished::team_rows(tile, acc.warpgroup) - skipped, ROWS);
      if (skipped > 0 && rows <= 0) break;
      const Coordinates corner = {tile.first_column + (SWAPPED ? 0 : pass * COLUMNS),
                                  tile.first_row + acc.team() * ROWS + skipped, tile.batch()};
      drain();
      acc.sync_team();
      if constexpr (SWAPPED)
        stage_swapped(acc, pass, staging);
      else
        stage(acc, pass, staging);
      if constexpr (HAS_BOXES && !Hooks::SCATTERS) fence_copy_engine();
      acc.sync_team();
      if constexpr (Hooks::SCATTERS) {
        staging.scatter<Finished::TEAM_THREADS>(hooks, corner.row, corner.column, rows);
      } else {
        // Only the end of a dense result cuts a box short, and there the copy drops the rest.
        constexpr int SPARE_ROWS = GROUPING == Grouping::dense ? BOX_ROWS / 2 : 0;
        const int boxes = HAS_BOXES && is_aligned ? (rows + SPARE_ROWS) / BOX_ROWS : 0;
        if constexpr (HAS_BOXES) start_tensor_copies(staging, corner, boxes);
        if (boxes * BOX_ROWS < rows)
          staging.copy_out<Finished::TEAM_THREADS>(out, is_aligned, corner.batch, corner.row,
                                                   corner.column, boxes * BOX_ROWS, rows);
      }
    }
  }

  // Returns, in the threads that start them, once tensor copies have left the staging area.
  static WS_INLINE void drain() {
    if (starts_copies()) await_stores_read();
  }

  // The same, once they have arrived.
  static WS_INLINE void complete() {
    if (starts_copies()) await_stores();
  }

 private:
  static constexpr int ROWS = Finished::TEAM_ROWS / (SWAPPED ? STORE_PASSES : 1);
  static constexpr int COLUMNS = TILE_N / (SWAPPED ? 1 : STORE_PASSES);
  using Area = Staging<ROWS, COLUMNS>;

  // Swapped tiles come in many heights, so their boxes are low, and each warp starts some. Few rows
  // are sooner written by the threads.
  static constexpr int BOX_ROWS = SWAPPED ? 16 : ROWS;
  static constexpr bool HAS_BOXES = !SWAPPED || (ROWS % BOX_ROWS == 0 && Finished::TEAM_ROWS > 32);
  static constexpr int STARTING_WARPS = SWAPPED ? Finished::TEAM_THREADS / WARP_SIZE : 1;

  static_assert(STORE_PASSES == 1 ||
                    (SWAPPED ? Finished::TEAM_ROWS : TILE_N) % (16 * STORE_PASSES) == 0,
                "a pass stores a multiple of 16 columns, or of 16 rows of a swapped tile");

  static WS_INLINE int team_thread() { return thread_index() % Finished::TEAM_THREADS; }

  static WS_INLINE bool starts_copies() {
    return HAS_BOXES && (SWAPPED ? lane_index() : team_thread()) == 0;
  }

  // A template, so that the branch which is not taken is not compiled.
  template <class Accumulators>
  static WS_INLINE void stage(Accumulators& acc, int pass, const Area& staging) {
    constexpr int PER_PASS = Accumulators::COLUMNS / STORE_PASSES;
    const int first = pass * PER_PASS;
    const int team_row = acc.team() * ROWS;
    if constexpr (Accumulators::HOLDS_MATRICES && sizeof(Out) == 2) {
      // A warp stores 16 rows by 16 columns at once.
#pragma unroll
      for (int block = 0; block < Accumulators::ROWS / 2 * PER_PASS / 4; ++block) {
        const int r = block / (PER_PASS / 4) * 2, c = block % (PER_PASS / 4) * 4;
        const int row = acc.row(r) - team_row - lane_index() / 4 + lane_index() % 16;
        uint32 pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i)
          pairs[i] = bit_cast<uint32>(pair_at(acc, r + i % 2, first + c + i / 2 * 2));
        store_matrices(&staging.at(row, c * 4 + lane_index() / 16 * 8), pairs);
      }
    } else {
#pragma unroll
      for (int i = 0; i < Accumulators::ROWS * PER_PASS; i += 2) {
        const int r = i / PER_PASS, c = i % PER_PASS;
        staging.at<Vector<Out, 2>>(acc.row(r) - team_row, acc.column(c)) =
            pair_at(acc, r, first + c);
      }
    }
  }

  template <class Accumulators>
  static WS_INLINE void stage_swapped(Accumulators& acc, int pass, const Area& staging) {
    constexpr int PER_PASS = Accumulators::ROWS / STORE_PASSES;
    const auto pair = [&](int r, int c) {
      return narrow<Out>(acc.at(0, pass * PER_PASS + r, c), acc.at(0, pass * PER_PASS + r + 1, c));
    };
    if constexpr (sizeof(Out) == 2 && ROWS % 16 == 0 && Accumulators::COLUMNS % 2 == 0) {
      // A warp stores 16 rows by 16 columns at once.
#pragma unroll
      for (int block = 0; block < PER_PASS / 4 * Accumulators::COLUMNS / 2; ++block) {
        const int r = block % (PER_PASS / 4) * 4, c = block / (PER_PASS / 4) * 2;
        const int row = r * 4 + lane_index() / 16 * 8 + lane_index() % 8;
        const int column = acc.column(c) - lane_index() / 4 + lane_index() / 8 % 2 * 8;
        uint32 pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) pairs[i] = bit_cast<uint32>(pair(r + i / 2 * 2, c + i % 2));
        store_transposed_matrices(&staging.at(row, column), pairs);
      }
    } else {
#pragma unroll
      for (int i = 0; i < PER_PASS * Accumulators::COLUMNS; i += 2) {
        const int r = i % PER_PASS, c = i / PER_PASS;
        const Vector<Out, 2> both = pair(r, c);
        staging.at(acc.row(r), acc.column(c)) = both.at[0];
        staging.at(acc.row(r + 1), acc.column(c)) = both.at[1];
      }
    }
  }

  WS_INLINE void start_tensor_copies(const Area& staging, Coordinates corner, int boxes) const {
    constexpr uint32 PANELS = COLUMNS / Area::PANEL_COLUMNS;
    if (!starts_copies() || boxes == 0) return;
#pragma unroll 1
    for (uint32 i = team_thread() / WARP_SIZE; i < boxes * PANELS; i += STARTING_WARPS) {
      const int row = SWAPPED ? i / PANELS * BOX_ROWS : 0,
                column = i % PANELS * Area::PANEL_COLUMNS;
      store_box(map, {corner.column + column, corner.row + row, corner.batch},
                &staging.at(row, column));
    }
    commit_stores();
  }
};
