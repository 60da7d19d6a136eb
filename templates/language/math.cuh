// Functions of one float. Where no instruction is accurate on every target, they are Taylor series,
// cut where the next term is under fp32's precision.
#pragma once
#include "language/elements.cuh"
// clang-format off
#include "language/{{vendor}}.cuh"
// clang-format on

namespace language::scalar {

using vendor::ceil, vendor::exp2, vendor::floor, vendor::rint, vendor::rsqrt, ws_internal::sigmoid;

WS_INLINE float exp(float x) { return exponential(x); }
WS_INLINE float sqrt(float x) { return square_root(x); }

// The coefficients start with the constant one.
template <class... Higher>
WS_INLINE float polynomial(float x, float lowest, Higher... higher) {
  if constexpr (sizeof...(higher) == 0)
    return lowest;
  else
    return ws::fma(polynomial(x, higher...), x, lowest);
}

// Near 1 the instruction's error is absolute, so there the series of 2 artanh takes over.
WS_INLINE float log(float x) {
  const float s = (x - 1) * reciprocal(x + 1);
  const float series = polynomial(s * s, 2, 2 / 3.f, 2 / 5.f, 2 / 7.f, 2 / 9.f, 2 / 11.f, 2 / 13.f);
  return x > 0.5f && x < 2 ? s * series : vendor::log2(x) * 0.69314718f;
}

WS_INLINE float log2(float x) { return x > 0.5f && x < 2 ? log(x) * 1.44269504f : vendor::log2(x); }

// sin(x + quarters pi / 2). With pi / 2 in three parts, the remainder keeps its digits.
WS_INLINE float shifted_sine(float x, int quarters) {
  const float turns = vendor::rint(x * 0.63661977f);
  const float r = ws::fma(turns, 0x1.ee59dap-50f,
                          ws::fma(turns, 0x1.777a5cp-25f, ws::fma(turns, -0x1.921fb6p0f, x)));
  const float sine = r * polynomial(r * r, 1, -1 / 6.f, 1 / 120.f, -1 / 5040.f, 1 / 362880.f);
  const float cosine =
      polynomial(r * r, 1, -1 / 2.f, 1 / 24.f, -1 / 720.f, 1 / 40320.f, -1 / 3628800.f);
  const int quarter = bit_cast<int>(turns + 0x1.8p23f) + quarters;
  const float value = quarter & 1 ? cosine : sine;
  // Past this the quarter is no longer known, and no answer is better than a wrong one.
  return magnitude(x) > 0x1p22f ? infinity - infinity : quarter & 2 ? -value : value;
}

WS_INLINE float sin(float x) { return shifted_sine(x, 0); }
WS_INLINE float cos(float x) { return shifted_sine(x, 1); }

WS_INLINE float tanh(float x) {
  const float series = polynomial(x * x, 1, -1 / 3.f, 2 / 15.f, -17 / 315.f, 62 / 2835.f);
  const float size = 1 - 2 * reciprocal(exponential(2 * magnitude(x)) + 1);
  return magnitude(x) < 0.25f ? x * series : x < 0 ? -size : size;
}

// From 0.5 on it is formula 7.1.26 of Abramowitz and Stegun.
WS_INLINE float erf(float x) {
  const float series =
      polynomial(x * x, 1, -1 / 3.f, 1 / 10.f, -1 / 42.f, 1 / 216.f, -1 / 1320.f, 1 / 9360.f);
  const float t = reciprocal(1 + 0.3275911f * magnitude(x));
  const float tail =
      polynomial(t, 0, 0.254829592f, -0.284496736f, 1.421413741f, -1.453152027f, 1.061405429f);
  const float size = 1 - tail * exponential(-x * x);
  return magnitude(x) < 0.5f ? 1.12837917f * x * series : x < 0 ? -size : size;
}

}  // namespace language::scalar
