// GeGLU with GELU's approximation by tanh.
#pragma once
#include "include/numeric.cuh"

WS_INLINE float activate(float gate, float up, float, float) {
  // (1 + tanh y) / 2 is the sigmoid of 2y.
  return gate * sigmoid(gate * ws::fma(gate * gate, 0.0713548163f, 1.5957691216f)) * up;
}
