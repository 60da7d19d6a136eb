// The operators and functions that work element by element, on tiles and on numbers.
#pragma once
#include "language/map.cuh"
#include "language/math.cuh"

namespace language {

template <bool HOLDS>
struct Only {};
template <>
struct Only<true> {
  using Type = void;
};

template <class X>
constexpr bool is_whole_number = is_number<X> && !__is_class(X) && !is_same<X, fp32>;

// A range stays one when it is shifted, so that a load by it can still be wide.
template <class A, class B>
constexpr bool is_shift = Of<A>::KIND == Kind::range && is_whole_number<B>;

namespace types {

// A whole number that is divided by zero past a tile's end would stop the emulator.
// clang-format off
{{#each ["+", "-", "*", "/", "%", "&", "|", "^", "<<", ">>", "<", "<=", ">", ">=", "==", "!=", "&&", "||"]}}
template <class A, class B, class = typename Only<!is_number<A> || !is_number<B>>::Type>
WS_INLINE auto operator{{this}}(const A& a, const B& b) {
  {{#if (or (eq this "+") (eq this "-"))}}
  if constexpr (is_shift<A, B>) return Range<RowsOf<A>, ColumnsOf<A>>(a.start {{this}} b); else
  {{/if}}
  {{#if (eq this "+")}}
  if constexpr (is_shift<B, A>) return b + a; else
  {{/if}}
  {{#if (or (eq this "&") (eq this "|") (eq this "^"))}}
  if constexpr (is_same<ElementOf<A>, bool> && is_same<ElementOf<B>, bool>)
    return map_pure([](bool x, bool y) -> bool { return x {{this}} y; }, a, b); else
  {{/if}}
  {{#if (or (eq this "/") (eq this "%"))}}
  return map_pure<!is_same<Wide<ElementOf<B>>, fp32>>([](auto x, auto y) { return x {{this}} y; }, a, b);
  {{else}}
  return map_pure([](auto x, auto y) { return x {{this}} y; }, a, b);
  {{/if}}
}
{{/each}}

{{#each ["+", "-", "*", "/", "%", "&", "|", "^", "<<", ">>"]}}
template <class A, class B, class = typename A::IsValue>
WS_INLINE A& operator{{this}}=(A& a, const B& b) { return a = a {{this}} b; }
{{/each}}

{{#each ["-", "!"]}}
template <class A, class = typename A::IsValue>
WS_INLINE auto operator{{this}}(const A& a) { return map_pure([](auto x) { return {{this}}x; }, a); }
{{/each}}
// clang-format on

// On a mask it negates, as in NumPy.
template <class A, class = typename A::IsValue>
WS_INLINE auto operator~(const A& a) {
  if constexpr (is_same<ElementOf<A>, bool>)
    return !a;
  else
    return map_pure([](auto x) { return ~x; }, a);
}

}  // namespace types

template <class Mask, class A, class B>
WS_INLINE auto where(const Mask& mask, const A& a, const B& b) {
  // The values come first, so that it is the mask that moves if their layouts differ.
  return map_pure([](auto x, auto y, bool holds) { return holds ? x : y; }, a, b, mask);
}

// Both pass over NaN.
template <bool IS_MAXIMUM>
struct Extreme {
  template <class A, class B>
  WS_INLINE auto operator()(A a, B b) const {
    using T = Either<is_same<A, B>, A, decltype(a + b)>;
    if constexpr (is_same<T, fp32>)
      return IS_MAXIMUM ? max_of(a, b) : vendor::min_of(a, b);
    else
      return (T(a) > T(b)) == IS_MAXIMUM ? T(a) : T(b);
  }
};

template <class A, class B>
WS_INLINE auto maximum(const A& a, const B& b) {
  return map_pure(Extreme<true>{}, a, b);
}

template <class A, class B>
WS_INLINE auto minimum(const A& a, const B& b) {
  return map_pure(Extreme<false>{}, a, b);
}

template <class X, class Low, class High>
WS_INLINE auto clamp(const X& x, const Low& low, const High& high) {
  return minimum(maximum(x, low), high);
}

template <class X>
WS_INLINE auto abs(const X& x) {
  if constexpr (is_same<Wide<ElementOf<X>>, fp32>)
    return map_pure([](float value) { return magnitude(value); }, x);
  else
    return maximum(x, -x);
}

// It serves for constants too.
template <class A, class B>
WS_CONSTEXPR auto cdiv(const A& a, const B& b) {
  return (a + b - 1) / b;
}

template <class A, class B, class C>
WS_INLINE auto fma(const A& a, const B& b, const C& c) {
  return map_pure([](float x, float y, float z) { return ws::fma(x, y, z); }, a, b, c);
}

// clang-format off
{{#each ["exp", "exp2", "log", "log2", "sqrt", "rsqrt", "sin", "cos", "tanh", "erf", "floor", "ceil", "rint", "sigmoid"]}}
template <class X>
WS_INLINE auto {{this}}(const X& values) { return map_pure([](float x) { return scalar::{{this}}(x); }, values); }
{{/each}}
// clang-format on

}  // namespace language
