// bf16 or fp16 weights.
#pragma once
#include "include/format.cuh"

using WeightFormat = HalfWeights;
