// What happens to a tile's sums before they are stored. It knows no main loop, only a fragment:
//
//   ROWS, COLUMNS          how many distinct rows and columns this thread holds
//   row(r), column(c)      where they lie in the tile
//   at(matrix, r, c)       the sum there, for the gate (0) or up (1) matrix
//   max_along_rows(v, s)   makes v[r] the largest over all threads that share row r
//   speaks_for_rows()      true in one of the threads that share a row
#pragma once
#include "gemm/tile.cuh"

static_assert(!is_fp8<Out> || TILE_N == SCALE_BLOCK, "an FP8 tile is one scale block wide");

struct Epilogue {
  const View<const fp32>& a_scales;
  const View<const fp32>& b_scales;
  const View<const fp32>& up_scales;
  const View<fp32>& out_scales;

  // Leaves the result in matrix 0.
  template <class Fragment>
  WS_INLINE void apply(Fragment& sums, const Tile& tile, float* scratch) const {
    if constexpr (A_SCALES == Scales::row) scale_rows(sums, tile);
    if constexpr (B_SCALES == Scales::tensor || B_SCALES == Scales::row) scale_columns(sums, tile);
    if constexpr (GATED) swiglu(sums);
    if constexpr (is_fp8<Out>) requantize(sums, tile, scratch);
  }

 private:
  template <class Fragment>
  WS_INLINE void scale_rows(Fragment& sums, const Tile& tile) const {
#pragma unroll
    for (int r = 0; r < Fragment::ROWS; ++r) {
      const int row = tile.first_row + lesser(sums.row(r), tile.rows - 1);
      const float scale = a_scales(tile.batch(), row, 0);
#pragma unroll
      for (int i = 0; i < MATRICES * Fragment::COLUMNS; ++i)
        sums.at(i % MATRICES, r, i / MATRICES) *= scale;
    }
  }

  template <class Fragment>
  WS_INLINE void scale_columns(Fragment& sums, const Tile& tile) const {
#pragma unroll
    for (int i = 0; i < MATRICES * Fragment::COLUMNS; ++i) {
      const int matrix = i % MATRICES, c = i / MATRICES;
      const uint32 column = lesser(tile.first_column + sums.column(c), N - 1);
      const View<const fp32>& scales = matrix == 0 ? b_scales : up_scales;
      // The host keeps this step within 32 bits, so that an address takes one instruction.
      const uint32 step = B_SCALES == Scales::row ? scales.stride[1] * sizeof(float) : 0;
      const uint8* const first = reinterpret_cast<const uint8*>(&scales(tile.group, 0, 0));
      const float scale = *reinterpret_cast<const float*>(first + uint64{column} * step);
#pragma unroll
      for (int r = 0; r < Fragment::ROWS; ++r) sums.at(matrix, r, c) *= scale;
    }
  }

  template <class Fragment>
  static WS_INLINE void swiglu(Fragment& sums) {
#pragma unroll
    for (int i = 0; i < Fragment::ROWS * Fragment::COLUMNS; ++i) {
      const int r = i % Fragment::ROWS, c = i / Fragment::ROWS;
      float& gate = sums.at(0, r, c);
      gate = gate * sigmoid(gate) * sums.at(1, r, c);
    }
  }

  // Columns past N hold zeros, so they never raise a scale.
  template <class Fragment>
  WS_INLINE void requantize(Fragment& sums, const Tile& tile, float* scratch) const {
    float largest[Fragment::ROWS] = {};
#pragma unroll
    for (int i = 0; i < Fragment::ROWS * Fragment::COLUMNS; ++i) {
      const int r = i % Fragment::ROWS, c = i / Fragment::ROWS;
      largest[r] = max_of(largest[r], magnitude(sums.at(0, r, c)));
    }
    sums.max_along_rows(largest, scratch);

#pragma unroll
    for (int r = 0; r < Fragment::ROWS; ++r) {
      const float scale = fp8_scale(largest[r]);
      if (sums.speaks_for_rows() && sums.row(r) < tile.rows)
        out_scales(tile.batch(), tile.first_row + sums.row(r), tile.first_column / TILE_N) = scale;
      const float inverse = reciprocal(scale);
#pragma unroll
      for (int c = 0; c < Fragment::COLUMNS; ++c) sums.at(0, r, c) *= inverse;
    }
  }
};
