// GeGLU.
#pragma once
#include "include/numeric.cuh"

// Within 1e-7 (Abramowitz and Stegun, formula 26.2.17).
WS_INLINE float normal_cdf(float x) {
  const float t = reciprocal(ws::fma(magnitude(x), 0.2316419f, 1.0f));
  float series = ws::fma(t, 1.330274429f, -1.821255978f);
  series = ws::fma(t, ws::fma(t, ws::fma(t, series, 1.781477937f), -0.356563782f), 0.319381530f);
  const float density = 0.3989422804f * exponential(-0.5f * x * x);
  return x < 0.0f ? density * t * series : ws::fma(-density * t, series, 1.0f);
}

WS_INLINE float activate(float gate, float up, float, float) {
  return gate * normal_cdf(gate) * up;
}
