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
  // The epilogue multiplies such scales by this.
  static constexpr float SCALE_FACTOR = 1.0f;

  // See PackedWeights.
  static constexpr bool IS_PACKED = false, SUITS_SCALED_MMA = false, TAKES_FP4 = false;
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

// What a step gives: four pairs of neighbouring 16-bit weights, or four fours of FP8 ones.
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

// Scales lie by rows r and r + 8 together. This is the lane's r, and which of the two has a pair.
WS_INLINE int own_rows() { return row_of(lane_index(), 0) % 8; }
WS_INLINE int half_of(int pair) { return WARP_SIZE == 32 ? pair % 2 : lane_index() % 16 / 8; }

// The block of so many columns that holds one of the lane's words.
template <int BLOCK>
WS_INLINE int block_of(int word) {
  constexpr int WORD_K = ATOM_K / LANE_WORDS;
  return (word * WORD_K + (BLOCK < WORD_K ? column_of(lane_index(), 0, 0) : 0)) / BLOCK;
}

// For packing: `code(row, column)` of each pair of one of the lane's words, the first in the low
// BITS.
template <int BITS, class Code>
WS_INLINE Operand gather_pairs(int word, Code code) {
  Operand gathered;
#pragma unroll
  for (int pair = 0; pair < 4; ++pair) {
    const int row = row_of(lane_index(), pair), column = column_of(lane_index(), word, pair);
    gathered.pairs[pair] = code(row, column) | code(row, column + 1) << BITS;
  }
  return gathered;
}

// Formats that decode to FP8 are for WGMMA alone. A lane's word has eight codes of one row, for
// half of an instruction's operand.
constexpr int FP8_STEP_K = 32;
WS_INLINE int fp8_row_of(int word) { return lane_index() / 4 + word % 2 * 8; }
WS_INLINE int fp8_column_of(int word, int code) {
  return word / 2 * FP8_STEP_K + code / 4 * 16 + lane_index() % 4 * 4 + code % 4;
}

// Two bf16 times a scale, as two of the type T.
template <class T>
WS_INLINE uint32 scaled_pair(uint32 pair, float scale) {
  return bit_cast<uint32>(
      narrow<T>(scale * bit_cast<float>(pair << 16), scale * bit_cast<float>(pair & 0xffff0000)));
}

}  // namespace packed

// `Codes` is a lane's part of an `Atom`, in registers, and decodes to the type `Decoded`:
//
//   atom.pack(source)     writes it, by a whole warp; see packed/pack.cuh
//   Codes::of(atom)       reads it
//   decode(word)          gives a packed::Operand
//   has_fast_path()       whether decode_fast(word) gives the same for less work
//
// One that decodes to FP8 has a step for each two words, and no fast path. Its scales are applied
// to the sums instead:
//
//   SCALE_K               columns that share one
//   scale(step, half)     that of the lane's row r or r + 8
//
// SCALED_MMA says that this target's block-scaled instruction can take the atoms, with FP8 rows,
// or with NVFP4 ones if the format TAKES_FP4.
template <class AtomType, class CodesType, class DecodedType, bool SCALED_MMA = false>
struct PackedWeights : HalfWeights {
  using Atom = AtomType;
  using Codes = CodesType;
  using Decoded = DecodedType;
  static constexpr bool IS_PACKED = true, SUITS_SCALED_MMA = SCALED_MMA;
  static constexpr int ATOM_BYTES = sizeof(Atom);
  static_assert(ATOM_BYTES % 16 == 0, "atoms are copied 16 bytes at a time");
};

// With an fp32 scale for each output channel too.
template <class Packed>
struct WithChannelScales : Packed {
  static constexpr bool HAS_SCALES = true;
  static constexpr int SCALE_ROWS = 1;
};

// For `Codes` that have no fast path.
template <class Codes>
struct OnePath {
  WS_INLINE bool has_fast_path() const { return true; }
  WS_INLINE packed::Operand decode_fast(int word) const {
    return static_cast<const Codes*>(this)->decode(word);
  }
};
