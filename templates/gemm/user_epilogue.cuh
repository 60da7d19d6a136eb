// Has a GEMM end with a user's epilogue. The renderer has defined `UserEpilogue` from its template.
#pragma once
#include "gemm/hooks.cuh"
#include "gemm/tile.cuh"

struct UserHooks : NoHooks {
  static constexpr bool HAS_EPILOGUE = true, JOINS_GATE = UserEpilogue::ws_IS_GATED;
  UserEpilogue epilogue;

  // A rehearsal before the tile is multiplied has the L2 cache fetch what the epilogue will load.
  template <bool IS_REHEARSAL, class Fragment>
  WS_INLINE void finish(Fragment& acc, const Tile& tile) const {
    const auto of_group = [&](const auto& sums, const auto& up, auto rows, auto columns) {
      return epilogue(sums, up, rows, columns, tile.group);
    };
    language::run_epilogue<IS_REHEARSAL, JOINS_GATE ? MATRICES : 1>(acc, tile.first_row,
                                                                    tile.first_column, of_group);
    // Columns past N must not raise a scale.
    if constexpr (!IS_REHEARSAL && WRITES_SCALES && N % TILE_N != 0) {
#pragma unroll
      for (int i = 0; i < Fragment::ROWS * Fragment::COLUMNS; ++i) {
        const int r = i % Fragment::ROWS, c = i / Fragment::ROWS;
        if (tile.first_column + acc.column(c) >= N) acc.at(0, r, c) = 0.0f;
      }
    }
  }
};
