// The three FP8 formats on any target. They have the same fields, and differ in their bias and in
// which codes are NaN.
#pragma once
#include "include/numeric.cuh"

// The bias of e4m3b15 is that of fp16.
WS_INLINE float widen(e4m3b15 x) {
  return widen(fp16{static_cast<uint16>((x.bits & 0x80) << 8 | (x.bits & 0x7f) << 7)});
}

WS_INLINE float widen(e4m3fn x) {
  return (x.bits & 0x7f) == 0x7f ? bit_cast<float>(0x7fffffff) : 256 * widen(e4m3b15{x.bits});
}

WS_INLINE float widen(e4m3fnuz x) {
  return x.bits == 0x80 ? bit_cast<float>(0x7fffffff) : 128 * widen(e4m3b15{x.bits});
}

// Rounds to nearest even, saturates and keeps NaN, as a target does for its own format.
template <class T>
WS_INLINE T to_foreign_fp8(float x) {
  constexpr bool IS_FNUZ = is_same<T, e4m3fnuz>;
  constexpr uint32 BIAS = IS_FNUZ ? 8 : 7;
  if (x != x) return {IS_FNUZ ? 0x80 : 0x7f};
  const float size = magnitude(x) < FP8_MAX<T> ? magnitude(x) : FP8_MAX<T>;
  const uint32 bits = bit_cast<uint32>(size);
  // Adding 2^23 steps of the subnormal codes leaves their rounded number in the low bits.
  const uint32 subnormal = bit_cast<uint32>(size + (1 << (21 - BIAS))) & 0xf;
  const uint32 normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - ((127 - BIAS) << 3);
  const uint32 code = bits >> 23 > 127 - BIAS ? normal : subnormal;
  const uint32 sign = IS_FNUZ && code == 0 ? 0 : bit_cast<uint32>(x) >> 24 & 0x80;
  return {static_cast<uint8>(sign | code)};
}

// As MSCCL++ defines it: through fp16, with ties away from zero. There is no code for NaN.
WS_INLINE e4m3b15 to_b15(fp16 x) {
  const int code = (ws::min(x.bits & 0x7fff, 0x7f << 7) + 0x40) >> 7;
  return {static_cast<uint8>((x.bits >> 8 & 0x80) | code)};
}

// `narrow`, for any FP8 format too.
template <class T>
WS_INLINE Vector<T, 2> narrow_to_any(float first, float second) {
  if constexpr (is_same<T, e4m3b15>) {
    const Vector<fp16, 2> halves = narrow<fp16>(first, second);
    return {to_b15(halves.at[0]), to_b15(halves.at[1])};
  } else if constexpr (is_fp8<T> && !is_same<T, NativeFp8>) {
    return {to_foreign_fp8<T>(first), to_foreign_fp8<T>(second)};
  } else {
    return narrow<T>(first, second);
  }
}
