// FP8 weights with one scale for each matrix.
#pragma once
#include "include/format.cuh"

using WeightFormat = Fp8Weights<WHOLE, WHOLE>;
