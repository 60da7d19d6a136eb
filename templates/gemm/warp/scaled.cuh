// A wave's operands for FP8 times MXFP4 on gfx950, where one instruction covers a whole k-block.
#pragma once
#include "gemm/warp/loader.cuh"

struct ScaledSlice {
  atom::Operand<In> a[ATOMS_M];
  atom::Block b[MATRICES][ATOMS_N];

  template <class Format = WeightFormat>
  WS_INLINE void load(Stage& stage, int) {
    atom::load<false, 16 * ROW_BYTES>(a, [&](int row, int vector) {
      return vector_at(stage.a + Fragment::first_row(), row, vector);
    });
    const int row = lane_index() % 16, slice = lane_index() / 32, block = lane_index() / 16 % 2;
#pragma unroll
    for (int i = 0; i < MATRICES * ATOMS_N; ++i) {
      const auto& codes =
          stage.atoms<Format>(i / ATOMS_N, slice)[Fragment::first_column() / 16 + i % ATOMS_N];
      atom::Block& own = b[i / ATOMS_N][i % ATOMS_N];
#pragma unroll
      for (int word = 0; word < 4; ++word) own.words[word] = codes.lanes[16 * word + row].at[block];
      own.scale = codes.scale(row, block);
    }
  }

  WS_INLINE void multiply(Fragment& acc) const {
#pragma unroll
    for (int n = 0; n < MATRICES * ATOMS_N * ATOMS_M; ++n) {
      const int matrix = n / ATOMS_M / ATOMS_N, j = n / ATOMS_M % ATOMS_N, i = n % ATOMS_M;
      atom::multiply(acc.atoms[matrix][i][j], a[i], b[matrix][j]);
    }
  }
};
