// Takes a finished tile to global memory through a staging area, one part of it for each team.
// Whole tiles leave by tensor copy, under the next tile's multiplications. Tiles with padding rows,
// swapped tiles and outputs that are not 16-byte aligned are copied by the threads.
#pragma once
#include "gemm/sm90/pipeline.cuh"

struct Store {
  const TensorMap& map;
  const View<Out>& out;
  // Whether rows start and end on 16-byte boundaries. If not, `map` is not set.
  bool is_aligned;

  WS_INLINE void write(Finished& sums, const Tile& tile, uint8* all_staging) const {
    uint8* const staging = all_staging + sums.team() * (STAGING_BYTES / Finished::TEAMS);
    const int rows = Finished::team_rows(tile, sums.warpgroup);
    const bool by_tensor_copy = !SWAPPED && is_aligned && rows == ROWS;
#pragma unroll
    for (int pass = 0; pass < STORE_PASSES; ++pass) {
      const Coordinates corner = {tile.first_column + pass * COLUMNS,
                                  tile.first_row + sums.team() * ROWS, tile.batch()};
      drain();
      sums.sync_team();
      stage(sums, pass, staging);
      if constexpr (!SWAPPED) fence_copy_engine();
      sums.sync_team();
      if (by_tensor_copy)
        start_tensor_copies(staging, corner);
      else
        copy_by_threads(staging, corner, rows);
    }
  }

  // Returns, in the thread that starts them, once tensor copies have left the staging area.
  static WS_INLINE void drain() {
    if (!SWAPPED && team_thread() == 0) await_stores_read();
  }

 private:
  static constexpr int ROWS = Finished::TEAM_ROWS;
  static constexpr int COLUMNS = TILE_N / STORE_PASSES;
  // The area is a row of panels, each as wide as a swizzle pattern and a tensor copy's box.
  static constexpr int PANEL_BYTES = power_of_two_factor(COLUMNS * sizeof(Out), 128);
  static constexpr int PANEL_COLUMNS = PANEL_BYTES / sizeof(Out);

  static_assert(TILE_N % (16 * STORE_PASSES) == 0 && PANEL_BYTES >= 32,
                "a pass stores a multiple of 16 columns and 32 bytes");
  static_assert(!SWAPPED || STORE_PASSES == 1, "a swapped tile is stored in one pass");

  static WS_INLINE int team_thread() { return thread_index() % Finished::TEAM_THREADS; }

  // The swizzle exchanges a row's 16-byte pieces by bits 7 to 9 of their address.
  static WS_INLINE uint32 offset_of(uint32 row, uint32 column) {
    const uint32 twist = row * PANEL_BYTES / 128 % (PANEL_BYTES / 16) * 16;
    return (column / PANEL_COLUMNS * ROWS + row) * PANEL_BYTES +
           (column % PANEL_COLUMNS * static_cast<uint32>(sizeof(Out)) ^ twist);
  }

  static WS_INLINE void stage(Finished& sums, int pass, uint8* staging) {
    constexpr int PER_PASS = Finished::COLUMNS / STORE_PASSES;
    const int first = pass * PER_PASS;
    const int team_row = sums.team() * ROWS;
#pragma unroll
    for (int r = 0; r < Finished::ROWS; r += 2) {
      if constexpr (!SWAPPED && sizeof(Out) == 2) {
        // A warp stores 16 rows by 16 columns at once.
        const int row = sums.row(r) - team_row - lane_index() / 4 + lane_index() % 16;
#pragma unroll
        for (int c = 0; c < PER_PASS; c += 4) {
          uint32 pairs[4];
#pragma unroll
          for (int i = 0; i < 4; ++i)
            pairs[i] = bit_cast<uint32>(pair_at(sums, r + i % 2, first + c + i / 2 * 2));
          store_matrices(staging + offset_of(row, c * 4 + lane_index() / 16 * 8), pairs);
        }
      } else {
#pragma unroll
        for (int i = 0; i < PER_PASS; ++i) {
          const int row = sums.row(r + i % 2) - team_row, c = i / 2 * 2;
          const Vector<Out, 2> pair = pair_at(sums, r + i % 2, first + c);
          uint8* const place = staging + offset_of(row, sums.column(c));
          if constexpr (SWAPPED) {
            *reinterpret_cast<Out*>(place) = pair.at[0];
            *reinterpret_cast<Out*>(staging + offset_of(row, sums.column(c + 1))) = pair.at[1];
          } else {
            *reinterpret_cast<Vector<Out, 2>*>(place) = pair;
          }
        }
      }
    }
  }

  static WS_INLINE Vector<Out, 2> pair_at(Finished& sums, int r, int c) {
    return narrow<Out>(sums.at(0, r, c), sums.at(0, r, c + 1));
  }

  WS_INLINE void start_tensor_copies(const uint8* staging, Coordinates corner) const {
    if (team_thread() != 0) return;
#pragma unroll 1
    for (int column = 0; column < COLUMNS; column += PANEL_COLUMNS)
      store_box(map, {corner.column + column, corner.row, corner.batch},
                staging + column * ROWS * sizeof(Out));
    commit_stores();
  }

  WS_INLINE void copy_by_threads(const uint8* staging, Coordinates corner, int rows) const {
    if (is_aligned)
      copy_pieces<Vector<uint32, 4>>(staging, corner, rows);
    else
      copy_pieces<Out>(staging, corner, rows);
  }

  template <class Piece>
  WS_INLINE void copy_pieces(const uint8* staging, Coordinates corner, int rows) const {
    constexpr int WIDTH = sizeof(Piece) / sizeof(Out);
    constexpr uint32 PER_ROW = COLUMNS / WIDTH;
    Out* const origin = out.row(corner.batch, corner.row) + corner.column;
#pragma unroll 1
    for (uint32 i = team_thread(); i < rows * PER_ROW; i += Finished::TEAM_THREADS) {
      const int row = i / PER_ROW, column = i % PER_ROW * WIDTH;
      if (corner.column + column < N)
        *reinterpret_cast<Piece*>(origin + row * out.stride[1] + column) =
            *reinterpret_cast<const Piece*>(staging + offset_of(row, column));
    }
  }
};
