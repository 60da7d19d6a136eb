// MXFP8 weights: e4m3 codes with a power of two for each 32, for 16-bit activations.
#pragma once
#include "include/e4m3_codes.cuh"

namespace mxfp8 {

// clang-format off
using Decoded = {{DTYPE}};
// clang-format on
static_assert(sizeof(Decoded) == 2, "MXFP8 takes bf16 or fp16 activations");

struct Scales {
  static constexpr int BLOCK = 32;

  // As bf16, which holds every e8m0. Each block's word has those of rows r and r + 8.
  struct Rows {
    Vector<uint32, 2> blocks;

    WS_INLINE uint32 apply(uint32 codes, int block, int half) const {
      const uint32 weights = multiply_pairs(codes, half_twice(blocks.at[block], half));
      return is_same<Decoded, bf16> ? weights : packed::scaled_pair<Decoded>(weights, 1.0f);
    }
  } rows[packed::ATOM_ROWS / 2];

  WS_INLINE Rows of_rows(int r) const { return rows[r]; }

  WS_INLINE void set(int row, int block, float scale) {
    reinterpret_cast<uint16*>(rows + row % 8)[2 * block + row / 8] = bit_cast<uint32>(scale) >> 16;
  }
};

}  // namespace mxfp8

using WeightFormat = e4m3_codes::Weights<mxfp8::Scales, mxfp8::Decoded>;
