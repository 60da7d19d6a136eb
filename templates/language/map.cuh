// Applies a function at each place of some values, which broadcast against each other.
#pragma once
#include "language/relayout.cuh"

namespace language {

// The longer axis. Of equal ones it is the first, unless that leaves more open.
template <class A, class B>
using Longer =
    Either<(B::SIZE > A::SIZE) ||
               (B::SIZE == A::SIZE && (A::IS_FREE || is_same<A, Absent>) && !is_same<B, Absent>),
           B, A>;

template <class First, class... Rest>
struct Shape : Layout<RowsOf<First>, ColumnsOf<First>> {};
template <class First, class Second, class... Rest>
struct Shape<First, Second, Rest...>
    : Layout<Longer<RowsOf<First>, typename Shape<Second, Rest...>::Rows>,
             Longer<ColumnsOf<First>, typename Shape<Second, Rest...>::Columns>> {};

// The layout of the first value that lies in registers and has the whole shape, if one does.
template <class Whole, class... X>
struct Leader {
  using Type = Settled<typename Whole::Rows, typename Whole::Columns>;
};
template <class Whole, class First, class... Rest>
struct Leader<Whole, First, Rest...> {
  static constexpr int R = Whole::Rows::SIZE, C = Whole::Columns::SIZE;
  using Type =
      Either<is_in_registers<First> && RowsOf<First>::SIZE == R && ColumnsOf<First>::SIZE == C,
             Layout<Either<R == 1, typename Whole::Rows, RowsOf<First>>,
                    Either<C == 1, typename Whole::Columns, ColumnsOf<First>>>,
             typename Leader<Whole, Rest...>::Type>;
};

template <class... X>
using Common = typename Leader<Shape<X...>, X...>::Type;

template <class F, class... X>
using ResultOf = Plain<decltype(some<F>()(some<Wide<ElementOf<X>>>()...))>;

// With IS_GUARDED, `f` is not called where the last round reaches past the tile.
template <class L, bool IS_GUARDED, class F, class... Tiles>
WS_INLINE auto apply(const F& f, const Tiles&... tiles) {
  using T = ResultOf<F, Tiles...>;
  TileIn<T, L> result;
#pragma unroll
  for (int i = 0; i < result.COUNT; ++i) {
    const int r = i / L::Columns::COUNT, c = i % L::Columns::COUNT;
    const bool is_real = !IS_GUARDED || (L::Rows::holds(r) && L::Columns::holds(c));
    result.held.set(i, is_real ? f(tiles.get(r, c)...) : T{});
  }
  return result;
}

template <class F, class... X>
WS_INLINE auto map(const F& f, const X&... x) {
  if constexpr ((is_number<X> && ...))
    return f(convert<Wide<X>>(x)...);
  else
    return apply<Common<X...>, true>(f, fit<Common<X...>>(x)...);
}

// The same for a function with no side effects. Of indices and numbers alone it makes a formula.
template <bool IS_GUARDED = false, class F, class... X>
WS_INLINE auto map_pure(const F& f, const X&... x) {
  if constexpr ((is_number<X> && ...)) {
    return f(convert<Wide<X>>(x)...);
  } else if constexpr (((is_number<X> || Of<X>::KIND == Kind::range ||
                         Of<X>::KIND == Kind::formula) &&
                        ...)) {
    return formula<ResultOf<F, X...>, typename Shape<X...>::Rows, typename Shape<X...>::Columns>(
        [f, x...](auto layout) {
          using L = decltype(layout);
          return apply<L, IS_GUARDED>(f, fit<L>(x)...);
        });
  } else {
    return apply<Common<X...>, IS_GUARDED>(f, fit<Common<X...>>(x)...);
  }
}

template <class L, class F, class... Tiles>
WS_INLINE void visit(const F& f, const Tiles&... tiles) {
  if (!is_owner<typename L::Rows, typename L::Columns>()) return;
#pragma unroll
  for (int i = 0; i < L::Rows::COUNT * L::Columns::COUNT; ++i) {
    const int r = i / L::Columns::COUNT, c = i % L::Columns::COUNT;
    if (L::Rows::holds(r) && L::Columns::holds(c)) f(tiles.get(r, c)...);
  }
}

template <class L>
constexpr bool is_of_epilogue = L::Rows::IS_FRAGMENT || L::Columns::IS_FRAGMENT;

// Calls `f` exactly once for each place.
template <class F, class... X>
WS_INLINE void for_each(const F& f, const X&... x) {
  static_assert(!is_of_epilogue<Common<X...>>, "an epilogue can only return its result");
  visit<Common<X...>>(f, fit<Common<X...>>(x)...);
}

template <class To, class X>
WS_INLINE auto cast(const X& x) {
  if constexpr (is_number<X>)
    return convert<To>(x);
  else if constexpr (is_in_registers<X>)
    return converted<To>(to_tile(x));
  else
    return formula<To, RowsOf<X>, ColumnsOf<X>>(
        [x](auto layout) { return converted<To>(fit<decltype(layout)>(x)); });
}

template <class To, class X>
WS_INLINE auto bitcast(const X& x) {
  if constexpr (is_number<X>) {
    return bit_cast<To>(x);
  } else {
    const auto tile = to_tile(x);
    TileIn<To, LayoutOf<X>> result;
#pragma unroll
    for (int i = 0; i < tile.COUNT; ++i) result.held.set(i, bit_cast<To>(tile.held.raw(i)));
    return result;
  }
}

// Whether a variable of the type To can take a From without a silent rounding.
template <class To, class From>
WS_CONSTEXPR bool can_take() {
  if constexpr (is_same<To, From>)
    return true;
  else if constexpr (is_narrow<To> || is_same<To, bool>)
    return false;
  else
    return is_same<To, fp32> || !is_same<Wide<From>, fp32>;
}

template <class T, class Rows, class Columns>
template <class Other>
WS_INLINE Tile<T, Rows, Columns>& types::Tile<T, Rows, Columns>::operator=(const Other& other) {
  static_assert(
      can_take<T, ElementOf<Other>>(),
      "this tile's type cannot hold the value; cast<fp32> the tile where it is first set");
  held = converted<T>(broadcast<Layout<Rows, Columns>>(other)).held;
  return *this;
}

}  // namespace language
