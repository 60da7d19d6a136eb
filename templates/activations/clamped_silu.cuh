// gpt-oss's SwiGLU, which adds 1 to `up`.
#pragma once
#include "gemm/limit.cuh"

WS_INLINE float activate(float gate, float up, float alpha, float limit) {
  apply_limit(gate, up, limit);
  const float swish = gate * sigmoid(alpha * gate);
  return ws::fma(swish, up, swish);
}
