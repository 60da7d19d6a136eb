// Fills the stages of the warp-level loop. Every thread takes a share.
#pragma once
#include "gemm/warp/operands.cuh"

// This thread's share in loading ROWS rows of one operand, stage after stage, each in
// LOADING_SLICES parts. IS_RAGGED says whether a tile can reach past the operand's last row.
template <int ROWS, bool IS_RAGGED, int SPREAD = 1>
class RowLoader {
 public:
  // Rows from `count` on are filled with zeros.
  WS_INLINE RowLoader(const View<const In>& matrix, int batch, int first_row, int count,
                      int k_block)
      : source(reinterpret_cast<const uint8*>(
                   matrix.row(batch, stored_row<SPREAD>(first_row + own_row()))) +
               int64{k_block} * ROW_BYTES + 16 * own_vector()),
        vectors_per_row(opaque(SPREAD * matrix.stride[1] * sizeof(In) / 16)),
        rows_left(count - own_row()) {}

  WS_INLINE void start(uint8 (*rows)[ROW_BYTES], int k_block, int part) {
    constexpr int64 K_BYTES = static_cast<int64>(K) * sizeof(In);
    constexpr int TAIL = K_BYTES - static_cast<int64>(K_BLOCKS - 1) * ROW_BYTES;
    const int tail_bytes = TAIL - 16 * own_vector() == 8 ? 8 : 16 * own_vector() < TAIL ? 16 : 0;
    const int bytes = TAIL == ROW_BYTES || k_block < K_BLOCKS - 1 ? 16 : tail_bytes;
#pragma unroll
    for (int i = 0; i < ROUNDS; ++i)
      if (takes_part(i) && i % LOADING_SLICES == part)
        transfers[i].start(place(rows, i),
                           source + uint64{vectors_per_row} * (i * ROUND_ROWS * 16u),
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
  static WS_INLINE int own_vector() { return thread_index() % 8; }
  static WS_INLINE bool takes_part(int round) {
    return (round + 1) * ROUND_ROWS <= ROWS || own_row() < ROWS % ROUND_ROWS;
  }
  static WS_INLINE uint8* place(uint8 (*rows)[ROW_BYTES], int round) {
    return vector_at(rows, own_row(), own_vector()) + round * ROUND_ROWS * ROW_BYTES;
  }

  const uint8* source;
  // In 32 bits, an address takes one instruction. Rows 64 GiB apart never fill a round.
  const uint32 vectors_per_row;
  const int rows_left;
  Transfer transfers[ROUNDS];
};

// The same for a tile's atoms of packed weights, which lie together and are copied as they are.
template <int ATOM_BYTES>
class PackedLoader {
 public:
  // The view's strides count bytes.
  WS_INLINE PackedLoader(const View<const In>& matrix, int batch, int first_row, int count,
                         int k_block)
      : source(reinterpret_cast<const uint8*>(matrix.data) + batch * matrix.stride[0] +
               k_block * STAGE_SLICES * SLICE_BYTES +
               int64{first_row / packed::ATOM_ROWS} * ATOM_BYTES + own_offset(0)),
        bytes(ws::min(ceil_div(count, packed::ATOM_ROWS), TILE_ATOMS) * ATOM_BYTES) {}

  WS_INLINE void start(uint8 (*rows)[ROW_BYTES], int k_block, int part) {
#pragma unroll
    for (int i = 0; i < STAGE_SLICES * ROUNDS; ++i) {
      const int slice = i / ROUNDS, round = i % ROUNDS;
      const bool exists = slice == 0 || k_block * STAGE_SLICES + slice < PACKED_SLICES;
      if (takes_part(round) && i % LOADING_SLICES == part)
        transfers[i].start(place(rows, i), source + slice * SLICE_BYTES + round * THREADS * 16,
                           exists && own_offset(round) < bytes ? 16 : 0);
    }
    if (part == LOADING_SLICES - 1) source += STAGE_SLICES * SLICE_BYTES;
  }

  WS_INLINE void land(uint8 (*rows)[ROW_BYTES]) const {
#pragma unroll
    for (int i = 0; i < STAGE_SLICES * ROUNDS; ++i)
      if (takes_part(i % ROUNDS)) transfers[i].land(place(rows, i));
  }

 private:
  static constexpr int64 SLICE_BYTES = int64{ceil_div(N, packed::ATOM_ROWS)} * ATOM_BYTES;
  static constexpr int ROUNDS = ceil_div(TILE_ATOMS * ATOM_BYTES, THREADS * 16);

  static WS_INLINE int own_offset(int round) { return (round * THREADS + thread_index()) * 16; }
  static WS_INLINE bool takes_part(int round) {
    return own_offset(round) < TILE_ATOMS * ATOM_BYTES;
  }
  static WS_INLINE uint8* place(uint8 (*rows)[ROW_BYTES], int i) {
    return reinterpret_cast<uint8*>(rows) + i / ROUNDS * TILE_ATOMS * ATOM_BYTES +
           own_offset(i % ROUNDS);
  }

  const uint8* source;
  const int bytes;
  Transfer transfers[STAGE_SLICES * ROUNDS];
};

struct StageLoader {
  RowLoader<TILE_M, true> a;
  Either<IS_PACKED, PackedLoader<WeightFormat::ATOM_BYTES>,
         RowLoader<TILE_N, N % TILE_N != 0, 1 + INTERLEAVED>>
      b, up;
  const int end;

  WS_INLINE StageLoader(const Operands& from, const Tile& tile, KRange k_blocks)
      : a(from.a, tile.batch(), tile.first_row, tile.rows, k_blocks.first),
        b(from.b, tile.group, tile.first_column, N - tile.first_column, k_blocks.first),
        up(from.up, tile.group, tile.first_column, N - tile.first_column, k_blocks.first),
        end(k_blocks.end) {}

  // Past the last k-block there is nothing to load, but the count of groups must go on.
  WS_INLINE void start(Stage& stage, int k_block, int part) {
    if (k_block < end) {
      a.start(stage.a, k_block, part);
      b.start(stage.b[0], k_block, part);
      if constexpr (GATED) up.start(stage.b[MATRICES - 1], k_block, part);
    }
    if (part == LOADING_SLICES - 1) Transfer::commit();
  }

  WS_INLINE void land(Stage& stage, int k_block) const {
    if (k_block >= end) return;
    a.land(stage.a);
    b.land(stage.b[0]);
    if constexpr (GATED) up.land(stage.b[MATRICES - 1]);
  }
};
