// How a gated product joins its two sums.
#pragma once
#include "gemm/problem.cuh"

// The normal distribution's share below x, within 1e-7 (Abramowitz and Stegun, formula 26.2.17).
WS_INLINE float share_below(float x) {
  const float t = reciprocal(fused(magnitude(x), 0.2316419f, 1.0f));
  float series = fused(t, 1.330274429f, -1.821255978f);
  series = fused(t, fused(t, fused(t, series, 1.781477937f), -0.356563782f), 0.319381530f);
  const float density = 0.3989422804f * exponential(-0.5f * x * x);
  return x < 0.0f ? density * t * series : fused(-density * t, series, 1.0f);
}

// `alpha` and `limit` belong to the forms that clamp.
WS_INLINE float activate(float gate, float up, float alpha, float limit) {
  if constexpr (ACTIVATION == Activation::clamped_silu || ACTIVATION == Activation::limited_silu) {
    // Comparisons, as these keep a NaN.
    gate = gate > limit ? limit : gate;
    up = up > limit ? limit : up < -limit ? -limit : up;
  }
  if constexpr (ACTIVATION == Activation::clamped_silu) {
    const float opening = gate * sigmoid(alpha * gate);
    return fused(opening, up, opening);
  } else if constexpr (ACTIVATION == Activation::gelu) {
    return gate * share_below(gate) * up;
  } else if constexpr (ACTIVATION == Activation::gelu_tanh) {
    // (1 + tanh y) / 2 is the sigmoid of 2y.
    return gate * sigmoid(gate * fused(gate * gate, 0.0713548163f, 1.5957691216f)) * up;
  } else {
    return gate * sigmoid(gate) * up;
  }
}
