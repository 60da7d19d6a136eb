// FP8 weights with a scale for each 128x128 block.
#pragma once
#include "include/format.cuh"

using WeightFormat = Fp8Weights<SCALE_BLOCK, SCALE_BLOCK>;
