// SwiGLU with a clamp, as in DeepGEMM.
#pragma once
#include "include/numeric.cuh"

WS_INLINE float activate(float gate, float up, float, float limit) {
  // Comparisons keep a NaN, and min would not.
  gate = gate > limit ? limit : gate;
  up = up > limit ? limit : up < -limit ? -limit : up;
  return gate * sigmoid(gate) * up;
}
