// The warp-level main loop: mma.sync on NVIDIA and MFMA on AMD. Every thread both loads and
// multiplies, and the block meets once for each stage.
#pragma once
#include "gemm/warp/fragment.cuh"

constexpr int STAGES = lesser(MAX_STAGES, SHARED_BYTES / static_cast<int>(sizeof(Stage)));
static_assert(STAGES >= MIN_STAGES, "SHARED_BYTES is too small for the stages of this tile");

// A stage is multiplied in slices of one instruction's depth.
constexpr int SLICES = ROW_BYTES / atom::DEPTH_BYTES;

// A row's 16-byte pieces are exchanged by its number, so that eight rows cover all the banks.
WS_INLINE uint8* piece_at(uint8 (*rows)[ROW_BYTES], uint32 row, uint32 piece) {
  return rows[0] + opaque(row * ROW_BYTES + (piece ^ row % 8) * 16);
}

// This thread's share in loading ROWS rows of one operand, stage after stage, each in
// LOADING_SLICES parts. IS_RAGGED says whether a tile can reach past the operand's last row.
template <int ROWS, bool IS_RAGGED>
class RowLoader {
 public:
  // Rows from `count` on are filled with zeros.
  WS_INLINE RowLoader(const View<const In>& matrix, int batch, int first_row, int count)
      : source(reinterpret_cast<const uint8*>(matrix.row(batch, first_row + own_row())) +
               16 * own_piece()),
        pieces_per_row(opaque(matrix.stride[1] * sizeof(In) / 16)),
        rows_left(count - own_row()) {}

  WS_INLINE void start(uint8 (*rows)[ROW_BYTES], int step, int part) {
    constexpr int64 K_BYTES = static_cast<int64>(K) * sizeof(In);
    constexpr int TAIL = K_BYTES - static_cast<int64>(STEPS - 1) * ROW_BYTES;
    const int tail_bytes = TAIL - 16 * own_piece() == 8 ? 8 : 16 * own_piece() < TAIL ? 16 : 0;
    const int bytes = TAIL == ROW_BYTES || step < STEPS - 1 ? 16 : tail_bytes;
#pragma unroll
    for (int i = 0; i < ROUNDS; ++i)
      if (takes_part(i) && i % LOADING_SLICES == part)
        transfers[i].start(place(rows, i), source + uint64{pieces_per_row} * (i * ROUND_ROWS * 16u),
                           !IS_RAGGED || i * ROUND_ROWS < rows_left ? bytes : 0);
    if (part == LOADING_SLICES - 1) source += ROW_BYTES;
  }

  WS_INLINE void land(uint8 (*rows)[ROW_BYTES]) const {
#pragma unroll
    for (int i = 0; i < ROUNDS; ++i)
      if (takes_part(i)) transfers[i].land(place(rows, i));
  }

 private:
  // Eight threads load a row, so the block loads this many at once.
  static constexpr int ROUND_ROWS = THREADS / 8;
  static constexpr int ROUNDS = ceil_div(ROWS, ROUND_ROWS);

  static WS_INLINE int own_row() { return thread_index() / 8; }
  static WS_INLINE int own_piece() { return thread_index() % 8; }
  static WS_INLINE bool takes_part(int round) {
    return (round + 1) * ROUND_ROWS <= ROWS || own_row() < ROWS % ROUND_ROWS;
  }
  static WS_INLINE uint8* place(uint8 (*rows)[ROW_BYTES], int round) {
    return piece_at(rows, own_row(), own_piece()) + round * ROUND_ROWS * ROW_BYTES;
  }

  const uint8* source;
  // In 32 bits, an address takes one instruction. Rows 64 GiB apart never fill a round.
  const uint32 pieces_per_row;
  const int rows_left;
  Transfer transfers[ROUNDS];
};

struct Operands {
  const View<const In>& a;
  const View<const In>& b;
  const View<const In>& up;
  const View<const fp32>& a_scales;
  const View<const fp32>& b_scales;
  const View<const fp32>& up_scales;
};

struct StageLoader {
  RowLoader<TILE_M, true> a;
  RowLoader<TILE_N, N % TILE_N != 0> b, up;

  WS_INLINE StageLoader(const Operands& from, const Tile& tile)
      : a(from.a, tile.batch(), tile.first_row, tile.rows),
        b(from.b, tile.group, tile.first_column, N - tile.first_column),
        up(from.up, tile.group, tile.first_column, N - tile.first_column) {}

  // Past the last step there is nothing to load, but the count of groups must go on.
  WS_INLINE void start(Stage& stage, int step, int part) {
    if (step < STEPS) {
      a.start(stage.a, step, part);
      b.start(stage.b[0], step, part);
      if constexpr (GATED) up.start(stage.b[MATRICES - 1], step, part);
    }
    if (part == LOADING_SLICES - 1) Transfer::commit();
  }

  WS_INLINE void land(Stage& stage, int step) const {
    if (step >= STEPS) return;
    a.land(stage.a);
    b.land(stage.b[0]);
    if constexpr (GATED) up.land(stage.b[MATRICES - 1]);
  }
};

// Atoms of 16 rows from `first_row` on.
template <bool IS_B, int COUNT>
WS_INLINE void load_atoms(atom::Operand (&atoms)[COUNT], uint8 (*rows)[ROW_BYTES], int first_row,
                          int slice) {
  atom::load<IS_B, 16 * ROW_BYTES>(atoms, [=](int row, int piece) {
    return piece_at(rows + first_row, row, slice * atom::DEPTH_BYTES / 16 + piece);
  });
}

// A warp's operands for one slice, in registers.
struct Slice {
  atom::Operand a[ATOMS_M], b[MATRICES][ATOMS_N];

  WS_INLINE void load(Stage& stage, int slice) {
    load_atoms<false>(a, stage.a, Fragment::first_row(), slice);
#pragma unroll
    for (int matrix = 0; matrix < MATRICES; ++matrix)
      load_atoms<true>(b[matrix], stage.b[matrix], Fragment::first_column(), slice);
  }

  WS_INLINE void multiply(Fragment& sums) const {
#pragma unroll
    for (int n = 0; n < MATRICES * ATOMS_N * ATOMS_M; ++n) {
      const int matrix = n / ATOMS_M / ATOMS_N, j = n / ATOMS_M % ATOMS_N, i = n % ATOMS_M;
      atom::multiply(sums.atoms[matrix][i][j], a[i], b[matrix][j]);
    }
  }
};

// Multiplies the slice that is `held` while the next one is read. The stage's last slice stays
// held, which gives the tensor cores work while the block meets and reads the next stage's first.
template <class Start>
WS_INLINE void multiply_one_behind(Stage& stage, Slice& held, Fragment& sums, Start start_loads) {
#pragma unroll
  for (int slice = 0; slice < SLICES; ++slice) {
    start_loads(slice);
    Slice next;
    next.load(stage, slice);
    held.multiply(sums);
    held = next;
  }
}

// FP8: the stage is multiplied alone, then scaled and added in FP32. The scales are asked for
// first, so that they arrive meanwhile.
template <class Start>
WS_INLINE void multiply_and_promote(Stage& stage, const Operands& from, const Tile& tile, int step,
                                    Fragment& sums, Start start_loads) {
  // This many neighbouring atoms always share a scale block.
  constexpr int SHARING = power_of_two_factor(16 * ATOMS_N, SCALE_BLOCK) / 16;
  float rows[Fragment::ROWS], columns[MATRICES][ATOMS_N / SHARING];
#pragma unroll
  for (int r = 0; r < Fragment::ROWS; ++r) {
    const int row = tile.first_row + lesser(Fragment::row(r), tile.rows - 1);
    rows[r] = A_SCALES == Scales::block ? from.a_scales(tile.batch(), row, step) : 1.0f;
  }
#pragma unroll
  for (int n = 0; n < MATRICES * ATOMS_N / SHARING; ++n) {
    const int column =
        lesser(tile.first_column + Fragment::first_column() + n / MATRICES * SHARING * 16, N - 1);
    const View<const fp32>& scales = n % MATRICES == 0 ? from.b_scales : from.up_scales;
    columns[n % MATRICES][n / MATRICES] =
        B_SCALES == Scales::block ? scales(tile.group, column / SCALE_BLOCK, step) : 1.0f;
  }

  Fragment partial = {};
#pragma unroll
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
    sums.at(matrix, r, c) += rows[r] * columns[matrix][c / 4 / SHARING] * partial.at(matrix, r, c);
  }
}

// Adds the tile's product to `sums`. The stages are free again when this returns.
WS_INLINE void multiply_tile(Stage* stages, const Operands& from, const Tile& tile,
                             Fragment& sums) {
  constexpr int AHEAD = greater(STAGES - 1, 1);
  StageLoader loader(from, tile);
#pragma unroll 1
  for (int step = 0; step < AHEAD; ++step) {
#pragma unroll
    for (int part = 0; part < LOADING_SLICES; ++part) loader.start(stages[step], step, part);
    loader.land(stages[step], step);
  }

  Slice held = {};
  int reading = 0, filling = AHEAD % STAGES;
#pragma unroll 1
  for (int step = 0; step < STEPS; ++step) {
    // Past this, the stage to read is whole, and the one that was read last may be filled.
    Transfer::await<AHEAD - 1>();
    sync_block();
    const auto start_loads = [&](int slice) {
      const int part = slice - FIRST_LOADING_SLICE;
      if (part >= 0 && part < LOADING_SLICES) loader.start(stages[filling], step + AHEAD, part);
    };
    if constexpr (is_fp8<In>)
      multiply_and_promote(stages[reading], from, tile, step, sums, start_loads);
    else
      multiply_one_behind(stages[reading], held, sums, start_loads);
    if constexpr (STAGES == 1) sync_block();
    loader.land(stages[filling], step + AHEAD);
    filling = reading;
    reading = reading + 1 == STAGES ? 0 : reading + 1;
  }
  if constexpr (!is_fp8<In>) held.multiply(sums);
  sync_block();
}
