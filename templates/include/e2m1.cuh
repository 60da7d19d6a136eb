// Four-bit floats, as MXFP4 and NVFP4 keep them in an atom's words.
#pragma once
#include "include/format.cuh"

namespace e2m1 {

// clang-format off
// Whether tcgen05 reads MXFP4 as it lies.
constexpr bool LIES_IN_CORES = {{#if (or (eq target "sm_100a") (eq target "sm_103"))}}true{{else}}false{{/if}};
// Whether a word has the checkpoint's own bytes, which an instruction takes as they are.
constexpr bool IS_NATIVE = LIES_IN_CORES{{#if (eq target "gfx950")}} || true{{/if}};
// sm_120 has one too, which takes a code in each byte.
constexpr bool HAS_INSTRUCTION = IS_NATIVE{{#if (or (eq target "sm_120") (eq target "sm_121"))}} || true{{/if}};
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

}  // namespace e2m1
