// The warp-level main loop: mma.sync on NVIDIA and MFMA on AMD. Every thread both loads and
// multiplies, and the block synchronises once for each k-block.
#pragma once
#include "gemm/warp/loader.cuh"

constexpr int STAGES = ws::min(MAX_STAGES, SHARED_BYTES / static_cast<int>(sizeof(Stage)));
static_assert(STAGES >= MIN_STAGES, "SHARED_BYTES is too small for the stages of this tile");

// A warp's operands for one slice, in registers.
struct Slice {
  atom::Operand<In> a[ATOMS_M];
  Weights b;

  WS_INLINE void load(Stage& stage, int slice) {
    load_atoms<false>(a, stage.a, Fragment::first_row(), slice);
    b.load(stage, slice);
  }

  WS_INLINE void multiply(Fragment& acc) const {
#pragma unroll
    for (int n = 0; n < MATRICES * ATOMS_N * ATOMS_M; ++n) {
      const int matrix = n / ATOMS_M / ATOMS_N, j = n / ATOMS_M % ATOMS_N, i = n % ATOMS_M;
      atom::multiply(acc.atoms[matrix][i][j], a[i], b.atoms[matrix][j]);
    }
  }
};

// Multiplies the slice that is `held` while the next one is read. The stage's last slice stays
// held, which gives the tensor cores work while the block synchronises and reads the next stage's
// first.
template <class Start>
WS_INLINE void multiply_one_behind(Stage& stage, Slice& held, Fragment& acc, Start start_loads) {
#pragma unroll
  for (int slice = 0; slice < SLICES; ++slice) {
    start_loads(slice);
    Slice next;
    next.load(stage, slice);
    held.multiply(acc);
    held = next;
  }
}

// FP8: the stage is multiplied alone, then scaled and added in FP32. The scales are asked for
// first, so that they arrive meanwhile.
template <class Start>
WS_INLINE void multiply_and_promote(Stage& stage, const Operands& from, const Tile& tile,
                                    int k_block, Fragment& acc, Start start_loads) {
  // This many neighbouring atoms always share a scale block.
  constexpr int SHARING = power_of_two_factor(16 * ATOMS_N, SCALE_BLOCK) / 16;
  const auto b_scale = [&](int matrix, int row) {
    return scale_at(matrix == 0 ? from.b_scales : from.up_scales, tile.group, row,
                    k_block / STAGES_PER_B_SCALE);
  };
  float rows[Fragment::ROWS], columns[MATRICES][ATOMS_N / SHARING];
  // Two sets of sums leave no registers to keep each row's address in.
  const int last_row = fresh(tile.rows) - 1;
#pragma unroll
  for (int r = 0; r < Fragment::ROWS; ++r) {
    const int row = tile.first_row + ws::min(acc.row(r), last_row);
    rows[r] =
        A_SCALES == Scales::block ? scale_at(from.a_scales, tile.batch(), row, k_block) : 1.0f;
  }
#pragma unroll
  for (int n = 0; n < MATRICES * ATOMS_N / SHARING; ++n) {
    const int column =
        ws::min(tile.first_column + Fragment::first_column() + n / MATRICES * SHARING * 16, N - 1);
    columns[n % MATRICES][n / MATRICES] =
        B_BLOCK_ROWS > 1 ? b_scale(n % MATRICES, column / SCALE_BLOCK) : 1.0f;
  }

  Fragment partial = {};
  // Hopper widens FP8 for mma.sync, and has no registers to do so for several slices at once.
  constexpr int UNROLLED = WARP_SIZE == 32 ? 1 : SLICES;
#pragma unroll UNROLLED
  for (int slice = 0; slice < SLICES; ++slice) {
    start_loads(slice);
    Slice operands;
    operands.load(stage, slice);
    operands.multiply(partial);
  }
#pragma unroll
  for (int i = 0; i < MATRICES * Fragment::COLUMNS * Fragment::ROWS; ++i) {
    const int r = i % Fragment::ROWS, c = i / Fragment::ROWS % Fragment::COLUMNS;
    const int matrix = i / Fragment::ROWS / Fragment::COLUMNS;
    // There are too many 1x128 scales to ask for ahead.
    const float column = B_BLOCK_ROWS == 1
                             ? b_scale(matrix, ws::min(tile.first_column + acc.column(c), N - 1))
                             : columns[matrix][c / 4 / SHARING];
    acc.at(matrix, r, c) += rows[r] * column * partial.at(matrix, r, c);
  }
}

// Adds the tile's GEMM to `acc`. The stages are free again when this returns.
WS_INLINE void multiply_tile(Stage* stages, const Operands& from, const Tile& tile, KRange k_blocks,
                             Fragment& acc) {
  constexpr int AHEAD = ws::max(STAGES - 1, 1);
  StageLoader loader(from, tile, k_blocks);
#pragma unroll 1
  for (int i = 0; i < AHEAD; ++i) {
#pragma unroll
    for (int part = 0; part < LOADING_SLICES; ++part)
      loader.start(stages[i], k_blocks.first + i, part);
    loader.land(stages[i], k_blocks.first + i);
  }

  Slice held = {};
  int reading = 0, filling = AHEAD % STAGES;
#pragma unroll 1
  for (int k_block = k_blocks.first; k_block < k_blocks.end; ++k_block) {
    // Past this, the stage to read is whole, and the one that was read last may be filled.
    Transfer::await<AHEAD - 1>();
    sync_block();
    const auto start_loads = [&](int slice) {
      const int part = slice - FIRST_LOADING_SLICE;
      if (part >= 0 && part < LOADING_SLICES) loader.start(stages[filling], k_block + AHEAD, part);
    };
    if constexpr (is_fp8<In>)
      multiply_and_promote(stages[reading], from, tile, k_block, acc, start_loads);
    else
      multiply_one_behind(stages[reading], held, acc, start_loads);
    if constexpr (STAGES == 1) sync_block();
    loader.land(stages[filling], k_block + AHEAD);
    filling = reading;
    reading = reading + 1 == STAGES ? 0 : reading + 1;
  }
  if constexpr (!is_fp8<In>) held.multiply(acc);
  sync_block();
}
