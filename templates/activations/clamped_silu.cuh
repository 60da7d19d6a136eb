// gpt-oss's SwiGLU, which adds 1 to `up`.
#pragma once
#include "include/numeric.cuh"

WS_INLINE float activate(float gate, float up, float alpha, float limit) {
  // Comparisons keep a NaN, and min would not.
  gate = gate > limit ? limit : gate;
  up = up > limit ? limit : up < -limit ? -limit : up;
  const float swish = gate * sigmoid(alpha * gate);
  return ws::fma(swish, up, swish);
}
