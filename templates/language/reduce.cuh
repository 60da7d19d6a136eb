// Reductions. They are written along the columns, since exchanging a tile's axes is free.
#pragma once
#include "language/operators.cuh"

namespace language {

constexpr int EVERY_AXIS = -3;

// Calls `along_columns` with the tile turned so that AXIS is its columns, and turns the result
// back.
template <int AXIS, class X, class F>
WS_INLINE auto along(const X& x, const F& along_columns) {
  constexpr int RANK = is_same<RowsOf<X>, Absent> ? 1 : 2;
  static_assert(!is_number<X>, "this takes a tile; for two values use maximum, minimum or +");
  static_assert(AXIS >= -RANK && AXIS < RANK, "the tile has no such axis");
  static_assert(!is_of_epilogue<LayoutOf<X>>, "an epilogue works element by element");
  if constexpr (RANK == 2 && (AXIS == 0 || AXIS == -2))
    return flip(along_columns(flip(to_tile(x))));
  else
    return along_columns(to_tile(x));
}

// In pairs, which keeps chains of instructions short and sums accurate.
template <int FIRST, int COUNT, class Join, class At>
WS_INLINE auto join_pairwise(const Join& join, const At& at) {
  if constexpr (COUNT == 1)
    return at(FIRST);
  else
    return join(join_pairwise<FIRST, COUNT / 2>(join, at),
                join_pairwise<FIRST + COUNT / 2, COUNT - COUNT / 2>(join, at));
}

template <int LANES, int STEP, class Join, class T>
WS_INLINE T join_lanes(const Join& join, T value) {
#pragma unroll
  for (int lanes = 1; lanes < LANES; lanes *= 2)
    value = join(value, from_lane_xor(value, lanes * STEP));
  return value;
}

// All the threads that share a row get the same bits.
template <class Join, class T, class Rows, class Columns>
WS_INLINE Tile<Wide<T>, Rows, Unit> reduce_rows(const Tile<T, Rows, Columns>& tile,
                                                const Join& join, Wide<T> identity) {
  using W = Wide<T>;
  const auto joined = [&](const W& a, const W& b) -> W { return join(a, b); };
  Tile<W, Rows, Unit> result;
#pragma unroll
  for (int r = 0; r < Rows::COUNT; ++r) {
    const W own = join_pairwise<0, Columns::COUNT>(
        joined, [&](int c) { return Columns::holds(c) ? tile.get(r, c) : identity; });
    result.held.set(r, join_lanes<Columns::LANES, Columns::LANE_STEP>(joined, own));
  }
  if constexpr (Columns::WARPS > 1) {
    constexpr int WARPS = Columns::WARPS;
    W* const first = scratch<W, Rows::ROUNDS * Rows::SPAN * WARPS>() + Rows::first() * WARPS;
#pragma unroll
    for (int r = 0; r < Rows::COUNT; ++r)
      if (is_owner<Rows, Columns>() && Columns::lane() == 0)
        first[Rows::offset(r) * WARPS + Columns::warp()] = result.get(r, 0);
    sync_block();
#pragma unroll
    for (int r = 0; r < Rows::COUNT; ++r) {
      const W* const of_warps = first + Rows::offset(r) * WARPS;
      // The results of many warps would take each thread too many registers, so lanes share them.
      if constexpr (WARPS > 8 && Columns::LANES == WARP_SIZE)
        result.held.set(r, join_lanes<WARPS, 1>(joined, of_warps[Columns::lane() % WARPS]));
      else
        result.held.set(r, join_pairwise<0, WARPS>(joined, [&](int i) { return of_warps[i]; }));
    }
    sync_block();
  }
  return result;
}

// Along one axis of two, the result keeps that axis with one element, and so broadcasts back.
template <int AXIS = EVERY_AXIS, class X, class Join>
WS_INLINE auto reduce(const X& x, const Join& join, Wide<ElementOf<X>> identity) {
  const auto of_rows = [&](const auto& tile) { return reduce_rows(tile, join, identity); };
  if constexpr (is_same<RowsOf<X>, Absent>)
    return along<AXIS == EVERY_AXIS ? 0 : AXIS>(x, of_rows).get(0, 0);
  else if constexpr (AXIS == EVERY_AXIS)
    return along<0>(along<1>(x, of_rows), of_rows).get(0, 0);
  else
    return along<AXIS>(x, of_rows);
}

// A mask is counted.
template <class X>
using SumOf = Either<is_same<ElementOf<X>, bool>, int, Wide<ElementOf<X>>>;

template <int AXIS = EVERY_AXIS, class X>
WS_INLINE auto sum(const X& x) {
  return reduce<AXIS>(cast<SumOf<X>>(x), [](auto a, auto b) { return a + b; }, 0);
}

// What nothing lies beyond.
template <bool IS_HIGHEST, class T>
WS_CONSTEXPR T bound() {
  if constexpr (is_same<T, fp32>)
    return IS_HIGHEST ? infinity : -infinity;
  else if constexpr (is_same<T, bool>)
    return IS_HIGHEST;
  else
    return IS_HIGHEST ? largest<T> : ~largest<T>;
}

template <int AXIS = EVERY_AXIS, class X, class... More>
WS_INLINE auto max(const X& x, const More&... more) {
  static_assert(sizeof...(more) == 0, "max reduces one tile; maximum compares two values");
  return reduce<AXIS>(x, Extreme<true>{}, bound<false, Wide<ElementOf<X>>>());
}

template <int AXIS = EVERY_AXIS, class X, class... More>
WS_INLINE auto min(const X& x, const More&... more) {
  static_assert(sizeof...(more) == 0, "min reduces one tile; minimum compares two values");
  return reduce<AXIS>(x, Extreme<false>{}, bound<true, Wide<ElementOf<X>>>());
}

namespace types {

// Ranked by value, then by the lower index. NaN ranks as the worst value.
template <class T, bool IS_MAXIMUM>
struct Candidate {
  T value;
  int index;

  static WS_INLINE Candidate none() { return {bound<!IS_MAXIMUM, T>(), largest<int>}; }
  static WS_INLINE Candidate of(T value, int64 index) {
    return {value == value ? value : none().value, static_cast<int>(index)};
  }
  WS_INLINE bool beats(const Candidate& other) const {
    return (IS_MAXIMUM ? value > other.value : value < other.value) |
           ((value == other.value) & (index < other.index));
  }
};

template <class Values, class Indices>
struct Top {
  Values values;
  Indices indices;
};

}  // namespace types

struct Better {
  template <class Candidate>
  WS_INLINE Candidate operator()(const Candidate& a, const Candidate& b) const {
    return {a.beats(b) ? a.value : b.value, a.beats(b) ? a.index : b.index};
  }
};

template <bool IS_MAXIMUM, class X, class Indices>
WS_INLINE auto candidates(const X& x, const Indices& indices) {
  using T = Wide<ElementOf<X>>;
  const auto of = [](T value, int64 index) { return Candidate<T, IS_MAXIMUM>::of(value, index); };
  return map_pure(of, to_tile(x), indices);
}

// Over every axis of two, the index counts row after row.
template <bool IS_MAXIMUM, int AXIS, class X>
WS_INLINE auto index_of_extreme(const X& x) {
  constexpr bool IS_DOWN = !is_same<RowsOf<X>, Absent> && (AXIS == 0 || AXIS == -2);
  using Indices = Range<Either<AXIS == EVERY_AXIS || IS_DOWN, RowsOf<X>, Absent>,
                        Either<IS_DOWN, Unit, ColumnsOf<X>>>;
  using Best = Candidate<Wide<ElementOf<X>>, IS_MAXIMUM>;
  const auto best = reduce<AXIS>(candidates<IS_MAXIMUM>(x, Indices(0)), Better{}, Best::none());
  return map_pure([](const Best& one) { return one.index; }, best);
}

template <int AXIS = EVERY_AXIS, class X>
WS_INLINE auto argmax(const X& x) {
  return index_of_extreme<true, AXIS>(x);
}

template <int AXIS = EVERY_AXIS, class X>
WS_INLINE auto argmin(const X& x) {
  return index_of_extreme<false, AXIS>(x);
}

// The K largest of each row, in falling order. Each round finds the best after the last one's.
template <int K, class X>
WS_INLINE auto topk(const X& x) {
  static_assert(K >= 1 && K <= 64 && K <= ColumnsOf<X>::SIZE,
                "topk takes from 1 to 64 elements, and no more than a row has");
  using T = Wide<ElementOf<X>>;
  using Best = Candidate<T, true>;
  using Rows = typename LayoutOf<X>::Rows;
  using Places = Axis<K, power_of_two_factor(K, 4)>;
  auto left = along<-1>(candidates<true>(x, column_indices(x)), [](auto tile) { return tile; });
  Top<Tile<T, Rows, Places>, Tile<int, Rows, Places>> top{};
#pragma unroll 1
  for (int k = 0; k < K; ++k) {
    const auto best = reduce_rows(left, Better{}, Best::none());
    const auto without = [](const Best& one, const Best& taken) {
      return one.index == taken.index ? Best::none() : one;
    };
    left = map_pure(without, left, best);
#pragma unroll
    for (int i = 0; i < Rows::COUNT * K; ++i) {
      if (i % K != k) continue;
      top.values.held.set(i, best.get(i / K, 0).value);
      top.indices.held.set(i, best.get(i / K, 0).index);
    }
  }
  return top;
}

}  // namespace language
