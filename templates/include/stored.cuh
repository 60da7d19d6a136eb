// Reads scales and biases in the types that checkpoints and engines keep them in.
#pragma once
#include "include/numeric.cuh"

// The power of two that a byte biased by 127 stands for. 255 is NaN.
WS_INLINE float from_e8m0(uint32 byte) {
  // Neither end is a normal float: both need the first bit of the fraction.
  return bit_cast<float>(byte << 23 | (byte == 0 || byte == 255 ? 1u << 22 : 0));
}

template <class T>
WS_INLINE float scale_of(T stored) {
  return widen(stored);
}
WS_INLINE float scale_of(uint8 stored) { return from_e8m0(stored); }

// uint8 scales are e8m0. int32 ones are packed ue8m0: four blocks along K, from the low byte up.
template <class T>
constexpr int BLOCKS_IN = is_same<T, int32> ? 4 : 1;

// A block's scale, from the element that holds it.
template <class T>
WS_INLINE float scale_in(T stored, int block) {
  if constexpr (is_same<T, int32>)
    return from_e8m0(static_cast<uint32>(stored) >> (block & 3) * 8 & 0xff);
  else
    return scale_of(stored);
}

template <class T>
WS_INLINE float scale_at(const View<const T>& scales, int batch, int row, int block) {
  return scale_in(scales(batch, row, is_same<T, int32> ? block >> 2 : block), block);
}

// A bias's type is a run-time argument, so that one variant serves every engine's choice. Its view
// counts strides in bytes. src/ops/bias.rs chooses the value.
enum BiasType { BIAS_CONTIGUOUS_FP32, BIAS_FP32, BIAS_BF16, BIAS_FP16 };

WS_INLINE float read_bias(const uint8* at, int type) {
  if (type <= BIAS_FP32) return *reinterpret_cast<const float*>(at);
  const uint16 bits = *reinterpret_cast<const uint16*>(at);
  return type == BIAS_BF16 ? widen(bf16{bits}) : widen(fp16{bits});
}
