// Where a stage keeps its operands, and how a warp reads them.
#pragma once
#include "gemm/warp/fragment.cuh"

static_assert(!is_fp8<WeightFormat::Decoded>, "only WGMMA takes weights that decode to FP8");

using Stage = PlainStage;

struct Operands {
  const View<const In>& a;
  const View<const In>& b;
  const View<const In>& up;
  const View<const AScale>& a_scales;
  const View<const BScale>& b_scales;
  const View<const BScale>& up_scales;
};

// The k-blocks of a tile that a block multiplies.
struct KRange {
  int first, end;
};

// A stage is multiplied in slices of one instruction's K.
constexpr int SLICES = ROW_BYTES / atom::MMA_K_BYTES<In>;

// A row's 16-byte vectors are exchanged by its number, so that eight rows cover all the banks.
WS_INLINE uint8* vector_at(uint8 (*rows)[ROW_BYTES], uint32 row, uint32 vector) {
  return rows[0] + opaque(row * ROW_BYTES + (vector ^ row % 8) * 16);
}

// Where a row lies if, with a SPREAD of 2, each INTERLEAVE rows are followed by as many of another
// matrix.
template <int SPREAD>
WS_INLINE int stored_row(int row) {
  return row + (SPREAD - 1) * (row - row % INTERLEAVE);
}

// Atoms of 16 rows from `first_row` on.
template <bool IS_B, int COUNT>
WS_INLINE void load_atoms(atom::Operand<In> (&atoms)[COUNT], uint8 (*rows)[ROW_BYTES],
                          int first_row, int slice) {
  atom::load<IS_B, 16 * ROW_BYTES>(atoms, [=](int row, int vector) {
    return vector_at(rows + first_row, row, slice * atom::MMA_K_BYTES<In> / 16 + vector);
  });
}

// Before a read of LDS that has no alias information, as a copy of a structure has none, AMD's
// compiler waits for all loads into LDS. `__restrict__` gives it some, unless inlining is forced.
template <class Codes, class Atom, class... More>
__device__ inline Codes read_apart(const Atom* __restrict__ from, More... more) {
  return Codes::of(*from, more...);
}

// A warp's weights for one slice, in registers.
struct PlainWeights {
  atom::Operand<In> atoms[MATRICES][ATOMS_N];

  template <bool IS_FAST = false, class Format = WeightFormat>
  WS_INLINE void load(Stage& stage, int slice) {
#pragma unroll
    for (int matrix = 0; matrix < MATRICES; ++matrix) {
      if constexpr (Format::IS_PACKED) {
#pragma unroll
        for (int i = 0; i < ATOMS_N; ++i) {
          const auto codes = read_apart<typename Format::Codes>(stage.atoms<Format>(matrix) +
                                                                Fragment::first_column() / 16 + i);
          atoms[matrix][i] =
              atom::of_pairs<In>((IS_FAST ? codes.decode_fast(slice) : codes.decode(slice)).pairs);
        }
      } else {
        load_atoms<true>(atoms[matrix], stage.b[matrix], Fragment::first_column(), slice);
      }
    }
  }
};

// The same for an instruction that takes codes and scales as they are.
struct ScaledWeights {
  atom::Block atoms[MATRICES][ATOMS_N];

  template <bool IS_FAST = false, class Format = WeightFormat>
  WS_INLINE void load(Stage& stage, int slice) {
#pragma unroll
    for (int i = 0; i < MATRICES * ATOMS_N; ++i) {
      const int index = Fragment::first_column() / 16 + i % ATOMS_N;
      atoms[i / ATOMS_N][i % ATOMS_N] = read_apart<atom::Block>(
          stage.atoms<Format>(i / ATOMS_N, atom::Block::half_for(slice)) + index, slice);
    }
  }
};

using Weights = Either<USES_SCALED_MMA, ScaledWeights, PlainWeights>;
static_assert(!USES_SCALED_MMA || atom::HAS_BLOCK_SCALES,
              "this target does not multiply FP8 by MXFP4 in this loop");
