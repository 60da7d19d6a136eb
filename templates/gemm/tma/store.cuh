// Takes a finished tile to global memory through a staging area, one part of it for each team.
// Whole tiles leave by tensor copy, under the next tile's multiplications. Tiles with padding rows,
// swapped tiles and outputs that are not 16-byte aligned are copied by the threads.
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
    hooks.begin_tile(tile.group, tile.first_row, tile.rows, [] {
      complete();
      sync_warp();
      sync_threads<CONSUMER_THREADS>(TILES_WRITTEN);
    });
  }

  template <class Hooks>
  WS_INLINE void write(Finished& acc, const Tile& tile, uint8* all_staging,
                       const Hooks& hooks) const {
    const Area staging{all_staging + acc.team() * (STAGING_BYTES / Finished::TEAMS)};
    const int rows = Finished::team_rows(tile, acc.warpgroup);
    const bool by_tensor_copy = !SWAPPED && is_aligned && rows == ROWS;
#pragma unroll
    for (int pass = 0; pass < STORE_PASSES; ++pass) {
      const Coordinates corner = {tile.first_column + pass * COLUMNS,
                                  tile.first_row + acc.team() * ROWS, tile.batch()};
      drain();
      acc.sync_team();
      stage(acc, pass, staging);
      if constexpr (!SWAPPED && !Hooks::SCATTERS) fence_copy_engine();
      acc.sync_team();
      if constexpr (Hooks::SCATTERS)
        staging.scatter<Finished::TEAM_THREADS>(hooks, corner.row, corner.column, rows);
      else if (by_tensor_copy)
        start_tensor_copies(staging, corner);
      else
        staging.copy_out<Finished::TEAM_THREADS>(out, is_aligned, corner.batch, corner.row,
                                                 corner.column, rows);
    }
  }

  // Returns, in the thread that starts them, once tensor copies have left the staging area.
  static WS_INLINE void drain() {
    if (!SWAPPED && team_thread() == 0) await_stores_read();
  }

  // The same, once they have arrived.
  static WS_INLINE void complete() {
    if (!SWAPPED && team_thread() == 0) await_stores();
  }

 private:
  static constexpr int ROWS = Finished::TEAM_ROWS;
  static constexpr int COLUMNS = TILE_N / STORE_PASSES;
  using Area = Staging<ROWS, COLUMNS>;

  static_assert(TILE_N % (16 * STORE_PASSES) == 0, "a pass stores a multiple of 16 columns");
  static_assert(!SWAPPED || STORE_PASSES == 1, "a swapped tile is stored in one pass");

  static WS_INLINE int team_thread() { return thread_index() % Finished::TEAM_THREADS; }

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
    } else if constexpr (SWAPPED) {
#pragma unroll
      for (int i = 0; i < Accumulators::ROWS * PER_PASS; i += 2) {
        const int r = i % Accumulators::ROWS, c = i / Accumulators::ROWS;
        const Vector<Out, 2> pair =
            narrow<Out>(acc.at(0, r, first + c), acc.at(0, r + 1, first + c));
        staging.at(acc.row(r), acc.column(c)) = pair.at[0];
        staging.at(acc.row(r + 1), acc.column(c)) = pair.at[1];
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

  WS_INLINE void start_tensor_copies(const Area& staging, Coordinates corner) const {
    if (team_thread() != 0) return;
#pragma unroll 1
    for (int column = 0; column < COLUMNS; column += Area::PANEL_COLUMNS)
      store_box(map, {corner.column + column, corner.row, corner.batch}, &staging.at(0, column));
    commit_stores();
  }
};
