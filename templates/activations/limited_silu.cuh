// SwiGLU with a clamp, as in DeepGEMM.
#pragma once
#include "gemm/limit.cuh"

WS_INLINE float activate(float gate, float up, float, float limit) {
  apply_limit(gate, up, limit);
  return gate * sigmoid(gate) * up;
}
