// The clamp that two activations share.
#pragma once
#include "include/numeric.cuh"

// Holds `gate` under the limit and `up` within it. Comparisons keep a NaN, and min would not.
WS_INLINE void apply_limit(float& gate, float& up, float limit) {
  gate = gate > limit ? limit : gate;
  up = up > limit ? limit : up < -limit ? -limit : up;
}
