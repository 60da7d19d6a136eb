// MXFP4 weights, packed so that a lane finds its operands in one load and decodes them in
// registers. mxfp4/pack.cu makes this layout, which differs by target.
#pragma once
#include "include/format.cuh"

namespace mxfp4 {

using namespace packed;

// Weights that share a scale.
constexpr int BLOCK = 32;

struct alignas(16) Atom {
  Vector<uint32, LANE_WORDS> lanes[WARP_SIZE];
  // Word r has the scales of rows r and r + 8 in the first block, and then in the second.
  uint32 scales[ATOM_ROWS / 2];

  WS_INLINE uint32 scale(int row, int block) const {
    return reinterpret_cast<const uint8*>(scales)[row % 8 * 4 + block * 2 + row / 8];
  }
};

// clang-format off
// Whether the target has an instruction for FP8 times MXFP4. It takes the checkpoint's own bytes.
constexpr bool IS_NATIVE = {{#if (or (eq target "sm_100a") (eq target "gfx950"))}}true{{else}}false{{/if}};
// clang-format on

// A code's sign and three other bits, in these places of a bf16, are its value times 2^-126.
constexpr uint32 CODE_BITS = 0x81c081c0;

WS_INLINE uint32 spread(uint32 code) { return (code & 8) << 12 | (code & 7) << 6; }
WS_INLINE uint32 rotate_right(uint32 word, int bits) { return word >> bits | word << (32 - bits); }

// Four bytes of two codes each, as one word. For decoding they are spread, and three pairs then fit
// as they are. The last goes in the gaps, in an order that one multiplication undoes, as none of
// its partial products overlap.
WS_INLINE uint32 interlace(const uint32 (&bytes)[4]) {
  if (IS_NATIVE) return bytes[0] | bytes[1] << 8 | bytes[2] << 16 | bytes[3] << 24;
  const auto pair = [&](int i) { return spread(bytes[i]) | spread(bytes[i] >> 4) << 16; };
  return pair(0) | rotate_right(pair(1), 29) | rotate_right(pair(2), 26) |
         (pair(3) >> 3 & 0x180018) | (pair(3) >> 8 & 0x10001) | (pair(3) >> 14 & 0x20002);
}

WS_INLINE uint32 spread_pair(uint32 word, int pair) {
  if constexpr (IS_NATIVE)
    return CODE_BITS & (byte_of(word, pair) * 0x1001 & 0xf000f) * (1 << 6 | 1 << 12);
  else
    return CODE_BITS & (pair == 0  ? word
                        : pair < 3 ? rotate_right(word, 3 * pair)
                                   : (word & 0x1b001b) * (1 << 3 | 1 << 8 | 1 << 14));
}

struct Codes {
  Vector<uint32, LANE_WORDS> words;
  uint32 scales;

  static WS_INLINE Codes of(const Atom& atom) {
    return {atom.lanes[lane_index()], atom.scales[row_of(lane_index(), 0) % 8]};
  }

  // Exact, for every scale. Scale 255 is an infinity here, and its codes are packed as zeros, which
  // gives the NaN that it stands for.
  WS_INLINE Operand decode(int word) const {
    constexpr uint32 TWO_TO_126 = 0x7e807e80, TWO_TO_MINUS_127 = 0x00400040;
    Operand operand;
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const uint32 scale = ws::max(power(scales, word, pair), TWO_TO_MINUS_127);
      operand.pairs[pair] =
          multiply_pairs(multiply_pairs(spread_pair(words.at[word], pair), TWO_TO_126), scale);
    }
    return operand;
  }

  // Real weights have scales under 2, and 2^126 times such a scale is still a bf16.
  WS_INLINE bool has_fast_path() const { return (scales & 0x80808080) == 0; }

  // The same with half the multiplications.
  WS_INLINE Operand decode_fast(int word) const {
    Operand operand;
#pragma unroll
    for (int pair = 0; pair < 4; ++pair)
      operand.pairs[pair] = multiply_pairs(spread_pair(words.at[word], pair),
                                           power(scales + 126 * 0x01010101u, word, pair));
    return operand;
  }

 private:
  // Two bf16 whose exponent is a pair's own among `exponents`.
  static WS_INLINE uint32 power(uint32 exponents, int word, int pair) {
    const int byte = 2 * word / LANE_WORDS * 2 + row_of(lane_index(), pair) / 8;
    return byte_of(exponents, byte) * 0x00800080;
  }
};

}  // namespace mxfp4

using WeightFormat = PackedWeights<mxfp4::Atom, mxfp4::Codes, bf16, mxfp4::IS_NATIVE>;
