// MXFP8 weights for FP8 activations, whose scales tcgen05 applies.
#pragma once
#include "include/cores.cuh"

namespace mxfp8_fp8 {

struct Atom : cores::Atom<8, 16, 32> {
  template <class Source>
  WS_INLINE void pack(const Source& from) {
    fill([&](int row, int column) { return from.code(row, column); },
         [&](int row, int column) { return from.scale(row, column); });
  }
};

}  // namespace mxfp8_fp8

using WeightFormat = cores::Weights<mxfp8_fp8::Atom>;
