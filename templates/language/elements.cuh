// The element types, and conversions between them.
#pragma once
#include "include/fp8.cuh"

namespace language {

namespace types {

struct e5m2 {
  uint8 bits;
};

}  // namespace types

using namespace types;
using int8 = signed char;
using int16 = short;

template <class T>
struct WithoutConst {
  using Type = T;
};
template <class T>
struct WithoutConst<const T> {
  using Type = T;
};
template <class T>
using Plain = typename WithoutConst<T>::Type;

// Only for `decltype`.
template <class T>
__device__ const T& some();

template <class T>
constexpr bool is_narrow_float =
    is_same<T, bf16> || is_same<T, fp16> || is_fp8<T> || is_same<T, e4m3b15> || is_same<T, e5m2>;
template <class T>
constexpr bool is_narrow = sizeof(T) < 4 && !is_same<T, bool>;

// The type that an element is computed in.
template <class T>
using Wide = Either<is_narrow_float<T>, float, Either<is_narrow<T>, int, T>>;

constexpr float infinity = __builtin_bit_cast(float, 0x7f800000u);

template <class T>
WS_CONSTEXPR Wide<T> largest_of() {
  if constexpr (is_same<T, fp32>)
    return 0x1.fffffep127f;
  else if constexpr (is_same<T, bf16>)
    return 0x1.fep127f;
  else if constexpr (is_narrow_float<T>)
    return is_same<T, fp16>      ? 65504.0f
           : is_same<T, e5m2>    ? 57344.0f
           : is_same<T, e4m3b15> ? 1.875f
                                 : FP8_MAX<T>;
  else
    return ~0ull >> (64 - 8 * sizeof(T) + (T(-1) < T(1)));
}

// The largest finite value.
template <class T>
constexpr Wide<T> largest = largest_of<T>();

// Rounds to nearest even, saturates and keeps NaN, as the other FP8 formats do.
WS_INLINE e5m2 to_e5m2(float x) {
  constexpr float LIMIT = largest<e5m2>;
  const float size = magnitude(x) < LIMIT ? magnitude(x) : LIMIT;
  const uint32 bits = bit_cast<uint32>(size);
  // Adding 2^23 steps of the subnormal codes leaves their rounded number in the low bits.
  const uint32 subnormal = bit_cast<uint32>(size + 0x1p7f) & 7;
  const uint32 normal = ((bits + 0xfffff + (bits >> 21 & 1)) >> 21) - ((127 - 15) << 2);
  const uint32 code = x != x ? 0x7f : size < 0x1p-14f ? subnormal : normal;
  return {static_cast<uint8>((bit_cast<uint32>(x) >> 24 & 0x80) | code)};
}

template <class T>
WS_INLINE Vector<T, 2> narrow_pair(float first, float second) {
  if constexpr (is_same<T, e5m2>)
    return {to_e5m2(first), to_e5m2(second)};
  else
    return narrow_to_any<T>(first, second);
}

template <class To, class From>
WS_INLINE To convert(From value) {
  if constexpr (is_same<To, From>)
    return value;
  else if constexpr (is_same<From, e5m2>)
    return convert<To>(fp16{static_cast<uint16>(value.bits << 8)});
  else if constexpr (is_narrow_float<From>)
    return convert<To>(widen(value));
  else if constexpr (is_narrow_float<To>)
    return narrow_pair<To>(static_cast<float>(value), 0.0f).at[0];
  else
    return static_cast<To>(value);
}

}  // namespace language
