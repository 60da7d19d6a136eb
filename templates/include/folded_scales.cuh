// How MXFP4's block scales are folded into FP8 weights, beside one fp32 scale for each row.
#pragma once
#include "include/stored.cuh"

namespace folded {

// The largest blocks of a row decode to 2^6 times their codes, which takes 6 near e4m3's largest
// value. Blocks down to 11 binades smaller still decode to normal numbers, and are exact.
constexpr int TOP_EXPONENT = 6, BINADES = 11;

// Of a row whose largest block has this e8m0 scale. It stays a normal number.
WS_INLINE float row_scale(uint32 largest) {
  return from_e8m0(largest == 255 ? largest : ws::max(largest - TOP_EXPONENT, 1));
}

// How many binades a block lies above the smallest that is exact. It may be negative.
WS_INLINE int height(uint32 scale, float row_scale) {
  const int largest = (bit_cast<uint32>(row_scale) >> 23) + TOP_EXPONENT;
  return ws::min(static_cast<int>(scale) - largest, 0) + BINADES;
}

// Twice the size of an e2m1 code.
WS_INLINE uint32 doubled(uint32 code) { return 0xc8643210 >> code % 8 * 4 & 15; }

// The code whose value is nearest to that of `code` over 2^binades. A tie goes towards zero.
WS_INLINE uint32 shrunk(uint32 code, int binades) {
  const int shift = ws::clamp(binades, 0, 5);
  uint32 nearest = 0;
  while (nearest < 7 && (doubled(nearest) + doubled(nearest + 1)) << shift < 2 * doubled(code))
    ++nearest;
  return (code & 8) | nearest;
}

}  // namespace folded
