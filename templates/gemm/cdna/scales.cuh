// The block scales of the CDNA loop. A lane fetches those of one row in 64, as far ahead as the
// operands, and the wave hands them round when their k-block is multiplied.
#pragma once
#include "gemm/warp/operands.cuh"
#include "include/amd_buffer.cuh"

static_assert(B_BLOCK_ROWS != 1, "the CDNA loop takes no weights with a scale for each 1x128");

constexpr int ROW_SCALES = ceil_div(16 * ATOMS_M, WARP_SIZE);
// This many neighbouring atoms always share a scale of the weights.
constexpr int SHARING = power_of_two_factor(16 * ATOMS_N, SCALE_BLOCK) / 16;
constexpr int COLUMN_SCALES = ATOMS_N / SHARING;

// As memory has them. Widening one would wait for it.
struct FetchedScales {
  AScale rows[ROW_SCALES];
  // Lane l has those of the l-th run of atoms.
  BScale columns[MATRICES];
};

// They leave the registers that they were fetched into, which the next fetch needs.
struct BlockScales {
  // Those of the lane's row in each atom down.
  float rows[ATOMS_M], columns[MATRICES][COLUMN_SCALES];

  WS_INLINE BlockScales(const FetchedScales& fetched, int k_block) {
#pragma unroll
    for (int i = 0; i < ATOMS_M; ++i)
      rows[i] = A_SCALES != Scales::block
                    ? 1.0f
                    : pinned(ws::shuffle(scale_in(fetched.rows[i / 4], k_block),
                                         i % 4 * 16 + atom::row(0)));
#pragma unroll
    for (int i = 0; i < MATRICES * COLUMN_SCALES && B_BLOCK_ROWS > 0; ++i) {
      const float own = scale_in(fetched.columns[i % MATRICES], k_block / STAGES_PER_B_SCALE);
      columns[i % MATRICES][i / MATRICES] =
          pinned(bit_cast<float>(__builtin_amdgcn_readlane(bit_cast<int>(own), i / MATRICES)));
    }
  }

  WS_INLINE float of_atom(int matrix, int j) const {
    return B_BLOCK_ROWS > 0 ? columns[matrix][j / SHARING] : 1.0f;
  }
};

class ScaleLoader {
 public:
  WS_INLINE ScaleLoader(const Operands& from, const Tile& tile)
      : row_step(from.a_scales.stride[2]) {
#pragma unroll
    for (int i = 0; i < ROW_SCALES; ++i) {
      const int row = Fragment::first_row() + i * WARP_SIZE + lane_index();
      rows[i] = from.a_scales.row(tile.batch(), tile.first_row + ws::min(row, tile.rows - 1));
    }
    // If all lanes were known to agree, the scale would stay in the register that it is fetched
    // into.
    const int run = pinned(lane_index() % COLUMN_SCALES);
    const int column = tile.first_column + Fragment::first_column() + run * SHARING * 16;
    const int block = ws::min(column, N - 1) / SCALE_BLOCK;
#pragma unroll
    for (int matrix = 0; matrix < MATRICES; ++matrix) {
      const View<const BScale>& scales = matrix == 0 ? from.b_scales : from.up_scales;
      columns[matrix] = scales.row(tile.group, block);
      column_steps[matrix] = scales.stride[2];
    }
  }

  // Past the last k-block it reads that one's again.
  WS_INLINE void start(FetchedScales& fetched, int k_block) const {
    const int block = ws::min(k_block, K_BLOCKS - 1);
#pragma unroll
    for (int i = 0; i < ROW_SCALES && A_SCALES == Scales::block; ++i)
      fetched.rows[i] = rows[i][block / BLOCKS_IN<AScale> * row_step];
#pragma unroll
    for (int i = 0; i < MATRICES && B_BLOCK_ROWS > 0; ++i)
      fetched.columns[i] =
          columns[i][block / STAGES_PER_B_SCALE / BLOCKS_IN<BScale> * column_steps[i]];
  }

 private:
  const AScale* rows[ROW_SCALES];
  const BScale* columns[MATRICES];
  int64 row_step, column_steps[MATRICES];
};
