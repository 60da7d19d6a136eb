// Step's SwiGLU, which clamps the gate after its SiLU.
#pragma once
#include "include/numeric.cuh"

WS_INLINE float activate(float gate, float up, float, float limit) {
  // Comparisons keep a NaN, and min would not.
  const float swish = gate * sigmoid(gate);
  return (swish > limit ? limit : swish) * (up > limit ? limit : up < -limit ? -limit : up);
}
