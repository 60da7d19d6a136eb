// MXFP4 weights, packed so that a lane finds its operands in one load and decodes them in
// registers. The layout differs by target.
#pragma once
#include "include/cores.cuh"
#include "include/e2m1.cuh"

namespace mxfp4 {

using namespace packed;
using namespace e2m1;

// Weights that share a scale.
constexpr int BLOCK = 32;

template <class Source>
WS_INLINE uint32 kept_code(const Source& from, int row, int column) {
  return from.scale(row, column) == 255 ? 0 : from.code(row, column);
}

// Each lane's words lie together.
struct alignas(16) LaneAtom {
  Vector<uint32, LANE_WORDS> lanes[WARP_SIZE];
  // Word r has the scales of rows r and r + 8 in the first block, and then in the second.
  uint32 scales[ATOM_ROWS / 2];

  WS_INLINE uint32 scale(int row, int block) const {
    return reinterpret_cast<const uint8*>(scales)[row % 8 * 4 + block * 2 + row / 8];
  }

  WS_INLINE Vector<uint32, LANE_WORDS> words_of(int lane) const { return lanes[lane]; }
  WS_INLINE uint32 scales_of(int r) const { return scales[r]; }
  static WS_INLINE uint32 spread_pair(uint32 word, int pair) {
    return e2m1::spread_pair(word, pair);
  }

  template <class Source>
  WS_INLINE void pack(const Source& from) {
    const auto code = [&](int row, int column) { return kept_code(from, row, column); };
    const int lane = lane_index();
#pragma unroll 1
    for (int word = 0; word < LANE_WORDS; ++word)
      lanes[lane].at[word] = interlace(gather_pairs<4>(word, code).pairs);
    if (lane < sizeof(scales))
      reinterpret_cast<uint8*>(scales)[lane] =
          from.scale(lane / 4 + lane % 2 * 8, lane / 2 % 2 * BLOCK);
  }
};

// For tcgen05. The warp-level loop gathers the same words from it.
struct CoreAtom : cores::Atom<4, 16, BLOCK> {
  WS_INLINE uint32 scale(int row, int block) const { return scales[row][block]; }

  WS_INLINE Vector<uint32, LANE_WORDS> words_of(int lane) const {
    Vector<uint32, LANE_WORDS> words;
#pragma unroll
    for (int word = 0; word < LANE_WORDS; ++word) {
      // Of each row, bytes lane % 4 and the fourth after it.
      const auto of_row = [&](int half) {
        const auto bytes = reinterpret_cast<const Vector<uint32, 2>&>(codes[half][word][lane / 4]);
        return pick_bytes(bytes.at[0], bytes.at[1], 0x40 + lane % 4 * 0x11);
      };
      words.at[word] = pick_bytes(of_row(0), of_row(1), 0x5140);
    }
    return words;
  }

  WS_INLINE uint32 scales_of(int r) const {
    const uint16* const rows = reinterpret_cast<const uint16*>(scales);
    return pick_bytes(rows[r], rows[r + 8], 0x5140);
  }

  template <class Source>
  WS_INLINE void pack(const Source& from) {
    fill([&](int row, int column) { return kept_code(from, row, column); },
         [&](int row, int column) { return from.scale(row, column); });
  }
};

using Atom = Either<LIES_IN_CORES, CoreAtom, LaneAtom>;

struct Codes {
  Vector<uint32, LANE_WORDS> words;
  uint32 scales;
  // Of the lane's one row on AMD. Only one of the two forms is ever read.
  uint32 of_blocks[2];

  static WS_INLINE Codes of(const Atom& atom) {
    const int row = row_of(lane_index(), 0);
    return {atom.words_of(lane_index()),
            atom.scales_of(own_rows()),
            {atom.scale(row, 0), atom.scale(row, 1)}};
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

#ifdef __gfx950__
  WS_INLINE bool has_fast_path() const { return true; }

  WS_INLINE Operand decode_fast(int word) const {
    const uint32 codes = words.at[word];
    const float scale = bit_cast<float>(of_blocks[block_of<BLOCK>(word)] << 23);
    return {widen_e2m1<0>(codes, scale), widen_e2m1<1>(codes, scale), widen_e2m1<2>(codes, scale),
            widen_e2m1<3>(codes, scale)};
  }
#else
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
#endif

 private:
  // Two bf16 whose exponent is a pair's own among `exponents`.
  static WS_INLINE uint32 power(uint32 exponents, int word, int pair) {
    const uint32 of_both_blocks =
        (half_of(pair) == 0 ? exponents << 7 : exponents >> 1) & 0x7f807f80;
    return half_twice(of_both_blocks, block_of<BLOCK>(word));
  }
};

}  // namespace mxfp4

using WeightFormat = PackedWeights<mxfp4::Atom, mxfp4::Codes, bf16, e2m1::HAS_INSTRUCTION>;
