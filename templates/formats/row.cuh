// FP8 weights with a scale for each output channel.
#pragma once
#include "include/format.cuh"

using WeightFormat = Fp8Weights<1, WHOLE>;
