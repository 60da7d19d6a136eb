// NVFP4 weights: four-bit floats, an e4m3 scale for each 16, and the matrix's fp32 scale. A code
// times its block's scale is exact in 16 bits, and the epilogue applies the matrix's.
#pragma once
#include "include/e2m1.cuh"
#include "include/fp8.cuh"

namespace nvfp4 {

using namespace packed;
using namespace e2m1;

// clang-format off
using Decoded = {{DTYPE}};
// clang-format on
static_assert(sizeof(Decoded) == 2, "NVFP4 takes bf16 or fp16 activations");

constexpr int BLOCK = 16;

// A scale is kept as bits 4 to 11 of the bf16 that is 2^119 times its size. The bits above are the
// same for all of e4m3, even its subnormal numbers.
constexpr uint32 SCALE_BITS = 0x0ff00ff0, COMMON_BITS = 0x70007000;
// So weights decode to 2^-7 of their value.
constexpr float SHORTFALL = 128.0f;

struct alignas(16) Atom {
  Vector<uint32, LANE_WORDS> lanes[WARP_SIZE];
  // Each word has the scales of two blocks of row r, and then those of row r + 8.
  Vector<uint32, 2> scales[ATOM_ROWS / 2];

  // The codes take a scale's sign. Those of a scale of zero or NaN become zeros, and NaN is kept as
  // an infinity.
  template <class Source>
  WS_INLINE void pack(const Source& from) {
    const auto scale = [&](int row, int column) { return widen(e4m3fn{from.scale(row, column)}); };
    const auto code = [&](int row, int column) {
      const float own = scale(row, column);
      return own > 0.0f ? from.code(row, column) : own < 0.0f ? from.code(row, column) ^ 8 : 0;
    };
#pragma unroll 1
    for (int word = 0; word < LANE_WORDS; ++word)
      lanes[lane_index()].at[word] = interlace(gather_pairs<4>(word, code).pairs);
    for (int i = lane_index(); i < sizeof(scales); i += WARP_SIZE) {
      const float own = scale(i / 8 + i / 2 % 2 * 8, (i / 4 % 2 * 2 + i % 2) * BLOCK);
      reinterpret_cast<uint8*>(scales)[i] =
          own != own ? 0xf8 : bit_cast<uint32>(own * 0x1p119f) >> 20 & 0xff;
    }
  }
};

struct Codes : OnePath<Codes> {
  Vector<uint32, LANE_WORDS> words;
  Vector<uint32, 2> scales;

  static WS_INLINE Codes of(const Atom& atom) {
    Codes codes;
    codes.words = atom.lanes[lane_index()];
    codes.scales = atom.scales[own_rows()];
    return codes;
  }

  WS_INLINE Operand decode(int word) const {
    const uint32 bytes = scales.at[2 * word / LANE_WORDS];
    const uint32 placed = block_of<BLOCK>(word) % 2 == 0 ? bytes << 4 : bytes >> 4;
    const uint32 of_both_rows = and_or(placed, SCALE_BITS, COMMON_BITS);
    Operand operand;
#pragma unroll
    for (int pair = 0; pair < 4; ++pair) {
      const uint32 weights = multiply_pairs(spread_pair(words.at[word], pair),
                                            half_twice(of_both_rows, half_of(pair)));
      operand.pairs[pair] = is_same<Decoded, bf16> ? weights : scaled_pair<Decoded>(weights, 1.0f);
    }
    return operand;
  }
};

}  // namespace nvfp4

struct WeightFormat : WithChannelScales<PackedWeights<nvfp4::Atom, nvfp4::Codes, nvfp4::Decoded>> {
  static constexpr float SCALE_FACTOR = nvfp4::SHORTFALL;
};
