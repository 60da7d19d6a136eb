// Kimi K3's SiTU: SwiGLU with soft limits on the gate and on `up`.
#pragma once
#include "include/numeric.cuh"

// limit tanh(x / limit), or x if the limit is infinite.
WS_INLINE float softly_limited(float x, float limit) {
  const float y = x * reciprocal(limit);
  // Near zero, the difference below would lose the bits that the series keeps.
  if (magnitude(y) < 0.0625f) return x * ws::fma(y * y, ws::fma(y * y, 2.0f / 15, -1.0f / 3), 1.0f);
  return limit * ws::fma(sigmoid(2.0f * y), 2.0f, -1.0f);
}

WS_INLINE float activate(float gate, float up, float alpha, float limit) {
  return softly_limited(gate, alpha) * sigmoid(gate) * softly_limited(up, limit);
}
