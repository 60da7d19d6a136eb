// MXFP4 weights as the products read them: packed so that a lane finds its operands in one load
// and decodes them in registers. mxfp4/pack.cu makes this layout, which differs by vendor.
//
// A matrix is its slices of 64 terms, one after another, each made of units of 16 rows.
#pragma once
#include "include/numeric.cuh"

namespace mxfp4 {

// Terms that share a scale.
constexpr int BLOCK = 32;
constexpr int UNIT_ROWS = 16;
constexpr int UNIT_DEPTH = 2 * BLOCK;
// A word is a lane's operand for one matrix instruction: four pairs of neighbouring terms.
constexpr int LANE_WORDS = UNIT_ROWS * UNIT_DEPTH / 8 / WARP_SIZE;

struct alignas(16) Unit {
  Vector<uint32, LANE_WORDS> lanes[WARP_SIZE];
  // Word r has the scales of rows r and r + 8 in the first block, and then in the second.
  uint32 scales[UNIT_ROWS / 2];
};

// Where a pair lies in its unit. A warp of 32 has the operand of mma.sync and WGMMA, and one of 64
// that of MFMA.
WS_INLINE int row_of(int lane, int pair) {
  return WARP_SIZE == 32 ? lane / 4 + pair % 2 * 8 : lane % 16;
}

WS_INLINE int depth_of(int lane, int word, int pair) {
  return WARP_SIZE == 32 ? word * 16 + pair / 2 * 8 + lane % 4 * 2
                         : word * 32 + lane / 16 * 8 + pair * 2;
}

// A code's sign and three other bits, in these places of a bf16, are its value times 2^-126.
constexpr uint32 CODE_BITS = 0x81c081c0;

WS_INLINE uint32 spread(uint32 code) { return (code & 8) << 12 | (code & 7) << 6; }
WS_INLINE uint32 turned(uint32 word, int bits) { return word >> bits | word << (32 - bits); }

// Four pairs of spread codes in one word. Three fit as they are. The last goes in the gaps, in an
// order that one multiplication undoes, as none of its partial products overlap.
WS_INLINE uint32 interlace(const uint32 (&pairs)[4]) {
  return pairs[0] | turned(pairs[1], 29) | turned(pairs[2], 26) | (pairs[3] >> 3 & 0x180018) |
         (pairs[3] >> 8 & 0x10001) | (pairs[3] >> 14 & 0x20002);
}

WS_INLINE uint32 spread_pair(uint32 word, int pair) {
  return CODE_BITS & (pair == 0  ? word
                      : pair < 3 ? turned(word, 3 * pair)
                                 : (word & 0x1b001b) * (1 << 3 | 1 << 8 | 1 << 14));
}

// Eight bf16 terms.
struct Terms {
  uint32 pairs[4];
};

// A lane's part of a unit, in registers.
struct Codes {
  Vector<uint32, LANE_WORDS> words;
  uint32 scales;

  static WS_INLINE Codes of(const Unit& unit) {
    return {unit.lanes[lane_index()], unit.scales[row_of(lane_index(), 0) % 8]};
  }

  // Exact, for every scale. Scale 255 is an infinity here, and its codes are packed as zeros, which
  // gives the NaN that it stands for.
  WS_INLINE Terms decode(int word) const {
    constexpr uint32 TWO_TO_126 = 0x7e807e80, TWO_TO_MINUS_127 = 0x00400040;
    Terms terms;
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const int byte = 2 * word / LANE_WORDS * 2 + row_of(lane_index(), pair) / 8;
      const uint32 scale = greater(byte_of(scales, byte) * 0x00800080, TWO_TO_MINUS_127);
      terms.pairs[pair] =
          multiply_pairs(multiply_pairs(spread_pair(words.at[word], pair), TWO_TO_126), scale);
    }
    return terms;
  }
};

}  // namespace mxfp4
