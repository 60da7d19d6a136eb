// Four-bit integer weights. Each is its code less a zero point, times a scale, rounded to 16 bits.
// Without zero points they are all 8.
#pragma once
#include "include/format.cuh"

namespace integer4 {

using namespace packed;

// clang-format off
using Decoded = {{DTYPE}};
constexpr int GROUP = {{B_GROUP}};
constexpr bool HAS_ZERO_POINTS = {{B_ZERO_POINTS}};
// clang-format on
static_assert(sizeof(Decoded) == 2, "int4 takes bf16 or fp16 activations; see int4_fp8");

// A longer group has its scale in each of its atoms.
constexpr int BLOCK = ws::min(GROUP, ATOM_K), BLOCKS = ATOM_K / BLOCK;
static_assert(BLOCK == 32 || GROUP % ATOM_K == 0, "a group has 32 columns, or a multiple of 64");

// Two of the power of two whose last bit counts as 1, so a code in the low bits adds its value.
constexpr uint32 OFFSETS = is_same<Decoded, bf16> ? 0x43004300 : 0x64006400;
constexpr uint32 SIGNS = 0x80008000;

// Each block's two are those of rows r and r + 8.
using Scales = Vector<uint32, BLOCKS>;
using ZeroPoints = Vector<uint16, BLOCKS>;

struct alignas(16) SymmetricAtom {
  // The pairs' first codes are in the low half of a word, and their second ones in the high half.
  Vector<uint32, LANE_WORDS> lanes[WARP_SIZE];
  Scales scales[ATOM_ROWS / 2];

  WS_INLINE ZeroPoints zero_points_of(int) const { return {}; }

  template <class Source>
  WS_INLINE void pack(const Source& from) {
    const int lane = lane_index();
    const auto code = [&](int row, int column) {
      return from.holds(row, column) ? from.code(row, column) : from.zero_point(row, column);
    };
#pragma unroll 1
    for (int word = 0; word < LANE_WORDS; ++word) {
      const Operand own = gather_pairs<16>(word, code);
      lanes[lane].at[word] =
          own.pairs[0] | own.pairs[1] << 4 | own.pairs[2] << 8 | own.pairs[3] << 12;
    }
    if (const int row = lane / BLOCKS, column = lane % BLOCKS * BLOCK; row < 8)
      scales[row].at[lane % BLOCKS] = bit_cast<uint32>(
          narrow<Decoded>(widen(from.scale(row, column)), widen(from.scale(row + 8, column))));
  }
};

struct AsymmetricAtom : SymmetricAtom {
  ZeroPoints zero_points[ATOM_ROWS / 2];

  WS_INLINE ZeroPoints zero_points_of(int rows) const { return zero_points[rows]; }

  template <class Source>
  WS_INLINE void pack(const Source& from) {
    SymmetricAtom::pack(from);
    const int lane = lane_index();
    if (const int row = lane / BLOCKS, column = lane % BLOCKS * BLOCK; row < 8)
      zero_points[row].at[lane % BLOCKS] =
          from.zero_point(row, column) | from.zero_point(row + 8, column) << 8;
  }
};

using Atom = Either<HAS_ZERO_POINTS, AsymmetricAtom, SymmetricAtom>;

struct Codes : OnePath<Codes> {
  Vector<uint32, LANE_WORDS> words;
  Scales scales;
  ZeroPoints zero_points;

  static WS_INLINE Codes of(const Atom& atom) {
    Codes codes;
    codes.words = atom.lanes[lane_index()];
    codes.scales = atom.scales[own_rows()];
    codes.zero_points = atom.zero_points_of(own_rows());
    return codes;
  }

  WS_INLINE Operand decode(int word) const {
    const int block = block_of<BLOCK>(word);
    Operand operand;
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const uint32 zero = HAS_ZERO_POINTS ? byte_of(zero_points.at[block], half_of(pair)) : 8;
      operand.pairs[pair] = scale_sums_of_pairs<Decoded>(
          and_or(words.at[word] >> 4 * pair, 0x000f000f, OFFSETS),
          zero * 0x10001 + (SIGNS | OFFSETS), half_twice(scales.at[block], half_of(pair)));
    }
    return operand;
  }
};

}  // namespace integer4

using WeightFormat = PackedWeights<integer4::Atom, integer4::Codes, integer4::Decoded>;
