// MXFP4 weights for FP8 activations on Hopper. A byte permute looks each code up in a table of
// e4m3 values, which its block's scale has shifted. The epilogue applies the row's scale.
#pragma once
#include "include/folded_scales.cuh"
#include "include/format.cuh"

namespace mxfp4_fp8 {

using namespace packed;

struct alignas(16) Atom {
  // Nibble i has the size of code i. The signs lie where they are needed: those of the first four
  // codes in the top bits of the bytes, and the others' four places lower.
  Vector<uint32, LANE_WORDS> lanes[WARP_SIZE];
  // For rows r and r + 8, byte w is the folded::height of word w's block.
  uint32 heights[ATOM_ROWS / 2];

  template <class Source>
  WS_INLINE void pack(const Source& from) {
    uint32 all = 0;
#pragma unroll 1
    for (int word = 0; word < LANE_WORDS; ++word) {
      const int row = fp8_row_of(word);
      const int height =
          folded::height(from.scale(row, word / 2 * FP8_STEP_K), from.channel_scale(row));
      uint32 bits = 0;
#pragma unroll 1
      for (int i = 0; i < 8; ++i) {
        const uint32 code = folded::shrunk(from.code(row, fp8_column_of(word, i)), -height);
        bits |= code % 8 << 4 * i | code / 8 << (i % 4 * 8 + (i < 4 ? 7 : 3));
      }
      lanes[lane_index()].at[word] = bits;
      all |= ws::max(height, 0) << 8 * word;
    }
    if (lane_index() % 4 == 0) heights[own_rows()] = all;
  }
};

struct Codes {
  static constexpr int SCALE_K = 128;
  Vector<uint32, LANE_WORDS> words;
  uint32 heights;

  static WS_INLINE Codes of(const Atom& atom) {
    return {atom.lanes[lane_index()], atom.heights[own_rows()]};
  }

  static WS_INLINE float scale(int, int) { return 1.0f; }

  WS_INLINE Operand decode(int step) const {
    Operand operand;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32 bits = words.at[2 * step + half], height = byte_of(heights, 2 * step + half);
      // The eight sizes at a height of 0. A binade adds 8 to each but the zero.
      const uint32 low = 0x14100800 + height * 0x08080800, high = 0x24201c18 + height * 0x08080808;
      const uint32 sizes = bits & 0x77777777;
      operand.pairs[half] = and_or(bits, 0x80808080, pick_bytes(low, high, sizes));
      operand.pairs[2 + half] = and_or(bits << 4, 0x80808080, pick_bytes(low, high, sizes >> 16));
    }
    return operand;
  }
};

}  // namespace mxfp4_fp8

using WeightFormat = WithChannelScales<PackedWeights<mxfp4_fp8::Atom, mxfp4_fp8::Codes, e4m3fn>>;
