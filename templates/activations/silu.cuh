// SwiGLU.
#pragma once
#include "include/numeric.cuh"

WS_INLINE float activate(float gate, float up, float, float) { return gate * sigmoid(gate) * up; }
