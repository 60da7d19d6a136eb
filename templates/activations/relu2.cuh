// Squared ReLU.
#pragma once
#include "include/numeric.cuh"

WS_INLINE float activate(float gate, float up, float, float) {
  // This comparison keeps a NaN.
  return (gate < 0.0f ? 0.0f : gate * gate) * up;
}
