// How a tile's accumulators are spread over the warps: WARPS_M by WARPS_N rectangles of 16x16
// atoms.
#pragma once
#include "gemm/tile.cuh"
// clang-format off
#include "include/{{vendor}}_matrix.cuh"
// clang-format on

constexpr int THREADS = WARPS_M * WARPS_N * WARP_SIZE;
constexpr int ATOMS_M = TILE_M / WARPS_M / 16;
constexpr int ATOMS_N = TILE_N / WARPS_N / 16;

static_assert(TILE_M % (16 * WARPS_M) == 0 && TILE_N % (16 * WARPS_N) == 0,
              "each warp takes whole atoms of 16x16");

// See epilogue.cuh for the interface.
struct Fragment {
  static constexpr int ROWS = ATOMS_M * atom::ROWS;
  static constexpr int COLUMNS = ATOMS_N * 4;

  atom::Accumulators atoms[MATRICES][ATOMS_M][ATOMS_N];
  // A main loop may hide this from the compiler, which then holds no addresses of the epilogue
  // through it.
  uint32 thread = thread_index();

  static WS_INLINE int warp_along_n(uint32 thread) { return thread / WARP_SIZE % WARPS_N; }
  static WS_INLINE int first_row(uint32 thread = thread_index()) {
    return thread / WARP_SIZE / WARPS_N * ATOMS_M * 16;
  }
  static WS_INLINE int first_column(uint32 thread = thread_index()) {
    return warp_along_n(thread) * ATOMS_N * 16;
  }

  WS_INLINE int lane() const { return thread % WARP_SIZE; }

  WS_INLINE float& at(int matrix, int r, int c) {
    return atoms[matrix][r / atom::ROWS][c / 4][atom::index_of(r % atom::ROWS, c % 4)];
  }
  WS_INLINE int row(int r) const {
    return first_row(thread) + r / atom::ROWS * 16 + atom::row(r % atom::ROWS, lane());
  }
  WS_INLINE int column(int c) const {
    return first_column(thread) + c / 4 * 16 + atom::column(c % 4, lane());
  }
  static WS_INLINE constexpr int row_offset(int r) {
    return r / atom::ROWS * 16 + atom::row_offset(r % atom::ROWS);
  }
  static WS_INLINE constexpr int column_offset(int c) {
    return c / 4 * 16 + atom::column_offset(c % 4);
  }
  WS_INLINE bool is_row_leader() const { return column(0) == 0; }

  // `scratch` holds WARPS_N floats for each row. It is free again when this returns.
  WS_INLINE void max_along_rows(float (&largest)[ROWS], float* scratch) const {
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
      const float of_warp = max_across_lanes<atom::FIRST_ROW_LANE, atom::END_ROW_LANE>(largest[r]);
      if (atom::column(0) == 0) scratch[row(r) * WARPS_N + warp_along_n(thread)] = of_warp;
    }
    sync_block();
#pragma unroll
    for (int i = 0; i < ROWS * WARPS_N; ++i)
      largest[i / WARPS_N] =
          max_of(largest[i / WARPS_N], scratch[row(i / WARPS_N) * WARPS_N + i % WARPS_N]);
    sync_block();
  }
};
