// What a GEMM needs to know of a format of weights. Each header in formats/ defines `WeightFormat`
// as one of the three kinds here. src/ops/format/ has the host's side.
#pragma once
#include "include/numeric.cuh"

// A side of a scale block that covers the whole matrix.
constexpr int WHOLE = 0;

// 16-bit weights, of the activations' type.
struct HalfWeights {
  // Whether its scales are a tensor of their own, and the rows and columns that share one.
  static constexpr bool HAS_SCALES = false;
  static constexpr int SCALE_ROWS = WHOLE, SCALE_K = WHOLE;

  // See PackedWeights.
  static constexpr bool IS_PACKED = false, SUITS_SCALED_MMA = false;
  static constexpr int ATOM_BYTES = 0;
  using Decoded = void;
};

template <int ROWS, int COLUMNS>
struct Fp8Weights : HalfWeights {
  static constexpr bool HAS_SCALES = true;
  static constexpr int SCALE_ROWS = ROWS, SCALE_K = COLUMNS;
};

// A packed matrix is its slices along K, one after another, and a slice is a column of atoms.
// An atom carries its own scales, so a scale block may be longer or shorter than a stage.
namespace packed {

constexpr int ATOM_ROWS = 16;
constexpr int ATOM_K = 64;
// A lane decodes its part of an atom in so many steps, each for one matrix instruction.
constexpr int LANE_WORDS = ATOM_ROWS * ATOM_K / 8 / WARP_SIZE;

// What a step gives: four pairs of neighbouring 16-bit weights.
struct Operand {
  uint32 pairs[4];
};

// Where a pair lies in its atom. A warp of 32 has the operand of mma.sync and WGMMA, and one of 64
// that of MFMA.
WS_INLINE int row_of(int lane, int pair) {
  return WARP_SIZE == 32 ? lane / 4 + pair % 2 * 8 : lane % 16;
}

WS_INLINE int column_of(int lane, int word, int pair) {
  return WARP_SIZE == 32 ? word * 16 + pair / 2 * 8 + lane % 4 * 2
                         : word * 32 + lane / 16 * 8 + pair * 2;
}

}  // namespace packed

// `Codes` is a lane's part of an `Atom`, in registers, and decodes to the type `Decoded`:
//
//   Codes::of(atom)       reads it
//   decode(word)          gives a packed::Operand
//   has_fast_path()       whether decode_fast(word) gives the same for less work
//
// SCALED_MMA says that this target's block-scaled instruction can take the atoms, with FP8 rows.
template <class AtomType, class CodesType, class DecodedType, bool SCALED_MMA = false>
struct PackedWeights : HalfWeights {
  using Atom = AtomType;
  using Codes = CodesType;
  using Decoded = DecodedType;
  static constexpr bool IS_PACKED = true, SUITS_SCALED_MMA = SCALED_MMA;
  static constexpr int ATOM_BYTES = sizeof(Atom);
  static_assert(ATOM_BYTES % 16 == 0, "atoms are copied 16 bytes at a time");
};
