// FP8 weights for 16-bit activations. Each is its code times an fp32 scale, rounded to 16 bits.
// Whatever a checkpoint's scales cover, an atom has one for each of its rows.
#pragma once
#include "include/e4m3_codes.cuh"

namespace w8a16 {

// clang-format off
using Decoded = {{DTYPE}};
// clang-format on
static_assert(sizeof(Decoded) == 2, "w8a16 takes bf16 or fp16 activations");

struct Scales {
  static constexpr int BLOCK = packed::ATOM_K;

  struct alignas(8) Rows {
    float upper, lower;

    WS_INLINE uint32 apply(uint32 codes, int, int half) const {
      return packed::scaled_pair<Decoded>(codes, half == 0 ? upper : lower);
    }
  } rows[packed::ATOM_ROWS / 2];

  WS_INLINE Rows of_rows(int r) const { return rows[r]; }

  WS_INLINE void set(int row, int, float scale) {
    (row < 8 ? rows[row % 8].upper : rows[row % 8].lower) = scale;
  }
};

}  // namespace w8a16

using WeightFormat = e4m3_codes::Weights<w8a16::Scales, w8a16::Decoded>;
