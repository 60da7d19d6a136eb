// Four-bit integer weights for FP8 activations on Hopper. A code less its zero point is exact in
// e4m3, and each group's sum is scaled in fp32, so no weight is rounded.
#pragma once
#include "include/format.cuh"

namespace int4_fp8 {

using namespace packed;

// clang-format off
constexpr int GROUP = {{B_GROUP}};
// clang-format on
constexpr int BLOCK = ws::min(GROUP, ATOM_K), BLOCKS = ATOM_K / BLOCK;
static_assert(GROUP == 32 || GROUP == 64 || GROUP == 128, "a group has 32, 64 or 128 columns");

// The bytes 0 to 15 are those numbers times 2^-9 in e4m3, as its first two binades have one step.
constexpr float SHORTFALL = 512.0f;

// For each block, of rows r and r + 8: the bits of an fp32 scale, whose last four are the zero
// point.
using Scales = Vector<uint32, 2 * BLOCKS>;

struct alignas(16) Atom {
  // The first four codes are the bytes' low halves.
  Vector<uint32, LANE_WORDS> lanes[WARP_SIZE];
  Scales scales[ATOM_ROWS / 2];

  template <class Source>
  WS_INLINE void pack(const Source& from) {
    const int lane = lane_index();
#pragma unroll 1
    for (int word = 0; word < LANE_WORDS; ++word) {
      uint32 bits = 0;
#pragma unroll 1
      for (int i = 0; i < 8; ++i) {
        const int row = fp8_row_of(word), column = fp8_column_of(word, i);
        bits |= (from.holds(row, column) ? from.code(row, column) : from.zero_point(row, column))
                << (i % 4 * 8 + i / 4 * 4);
      }
      lanes[lane].at[word] = bits;
    }
    if (const int row = lane % ATOM_ROWS, block = lane / ATOM_ROWS; block < BLOCKS) {
      const uint32 scale = bit_cast<uint32>(SHORTFALL * widen(from.scale(row, block * BLOCK)));
      scales[row % 8].at[2 * block + row / 8] = (scale & ~15) | from.zero_point(row, block * BLOCK);
    }
  }
};

struct Codes {
  static constexpr int SCALE_K = GROUP;
  Vector<uint32, LANE_WORDS> words;
  Scales scales;

  static WS_INLINE Codes of(const Atom& atom) {
    return {atom.lanes[lane_index()], atom.scales[own_rows()]};
  }

  WS_INLINE float scale(int step, int half) const {
    return bit_cast<float>(stored(step, half) & ~15);
  }

  WS_INLINE Operand decode(int step) const {
    constexpr uint32 SIGNS = 0x80808080;
    Operand operand;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32 codes = words.at[2 * step + i % 2] >> i / 2 * 4 & 0x0f0f0f0f;
      const uint32 zeros = stored(step, i % 2) % 16 * 0x01010101;
      // Each byte is 128 plus a difference. Where that is not negative, its top bit stays set.
      const uint32 above = codes + SIGNS - zeros, below = zeros + SIGNS - codes;
      const uint32 is_above = (above & SIGNS) / 128 * 255;
      operand.pairs[i] = ((above ^ SIGNS) & is_above) | (below & ~is_above);
    }
    return operand;
  }

 private:
  WS_INLINE uint32 stored(int step, int half) const {
    return scales.at[step * FP8_STEP_K / BLOCK * 2 + half];
  }
};

}  // namespace int4_fp8

using WeightFormat = PackedWeights<int4_fp8::Atom, int4_fp8::Codes, e4m3fn>;
