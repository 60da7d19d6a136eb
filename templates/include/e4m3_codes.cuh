// FP8 weights for 16-bit activations. `Scales` is a format's own part of an atom:
//
//   BLOCK                       columns that share a scale
//   set(row, block, scale)      for packing
//   of_rows(r)                  gives `Rows`: the scales of rows r and r + 8, in registers
//   rows.apply(pair, b, half)   two exact bf16 codes of block b, as weights
#pragma once
#include "include/format.cuh"
#include "include/stored.cuh"

namespace e4m3_codes {

using namespace packed;

template <class Scales>
struct alignas(16) Atom {
  // Two words of four codes for each step, in parts that a warp reads with one load each.
  static constexpr int PARTS = LANE_WORDS / 2;
  Vector<uint32, 4> lanes[PARTS][WARP_SIZE];
  Scales scales;

  // Decoding takes no code for NaN, so one that is makes its block's scale NaN.
  template <class Source>
  WS_INLINE void pack(const Source& from) {
    const int lane = lane_index();
#pragma unroll 1
    for (int word = 0; word < LANE_WORDS; ++word) {
      const Operand own =
          gather_pairs<16>(word, [&](int row, int column) { return from.code(row, column); });
      for (int i = 0; i < 2; ++i)
        lanes[word / 2][lane].at[word % 2 * 2 + i] = own.pairs[2 * i] << 8 | own.pairs[2 * i + 1];
    }
    const int row = lane % ATOM_ROWS, block = lane / ATOM_ROWS, first = block * Scales::BLOCK;
    if (first >= ATOM_K) return;
    float scale = from.holds(row, first) ? scale_of(from.scale(row, first)) : 0.0f;
#pragma unroll 1
    for (int column = first; column < first + Scales::BLOCK; ++column)
      if ((from.code(row, column) & 0x7f) == 0x7f) scale = bit_cast<float>(0x7fffffff);
    scales.set(row, block, scale);
  }
};

template <class Scales>
struct Codes : OnePath<Codes<Scales>> {
  Vector<uint32, 4> words[Atom<Scales>::PARTS];
  typename Scales::Rows rows;

  static WS_INLINE Codes of(const Atom<Scales>& atom) {
    Codes codes;
#pragma unroll
    for (int part = 0; part < Atom<Scales>::PARTS; ++part)
      codes.words[part] = atom.lanes[part][lane_index()];
    codes.rows = atom.scales.of_rows(own_rows());
    return codes;
  }

  WS_INLINE Operand decode(int word) const {
    // A code's seven low bits, four places under a bf16's sign, are its size times 2^-120.
    constexpr uint32 TWO_TO_120 = 0x7b807b80;
    Operand operand;
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const uint32 bytes = words[word / 2].at[word % 2 * 2 + pair / 2];
      const uint32 sizes = (pair % 2 == 0 ? bytes >> 4 : bytes << 4) & 0x07f007f0;
      const uint32 codes = and_or(bytes << pair % 2 * 8, 0x80008000, sizes);
      operand.pairs[pair] = rows.apply(multiply_pairs(codes, TWO_TO_120),
                                       block_of<Scales::BLOCK>(word), half_of(pair));
    }
    return operand;
  }
};

template <class Scales, class Decoded>
using Weights = PackedWeights<Atom<Scales>, Codes<Scales>, Decoded>;

}  // namespace e4m3_codes
