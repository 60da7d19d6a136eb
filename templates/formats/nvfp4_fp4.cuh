// NVFP4 weights for NVFP4 activations, whose block scales tcgen05 applies. The epilogue applies the
// matrix's scale.
#pragma once
#include "include/cores.cuh"

namespace nvfp4_fp4 {

struct Atom : cores::Atom<4, 32, 16> {
  // The instruction's scales have no sign, so the codes take it.
  template <class Source>
  WS_INLINE void pack(const Source& from) {
    fill([&](int row,
             int column) { return from.code(row, column) ^ from.scale(row, column) >> 7 << 3; },
         [&](int row, int column) { return from.scale(row, column) & 0x7f; });
  }
};

}  // namespace nvfp4_fp4

struct WeightFormat : WithChannelScales<cores::Weights<nvfp4_fp4::Atom>> {
  static constexpr bool TAKES_FP4 = true;
};
