// FP8 weights with a scale for each 1x128 block.
#pragma once
#include "include/format.cuh"

using WeightFormat = Fp8Weights<1, SCALE_BLOCK>;
