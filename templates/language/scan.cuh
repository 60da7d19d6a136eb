// Inclusive scans.
#pragma once
#include "language/reduce.cuh"

namespace language {

template <class T>
WS_INLINE T from_lane(const T& value, int lane) {
  if constexpr (sizeof(T) < 4) {
    return static_cast<T>(from_lane(static_cast<int>(value), lane));
  } else {
    auto words = bit_cast<Vector<uint32, sizeof(T) / 4>>(value);
#pragma unroll
    for (uint32& word : words.at) word = ws::shuffle(word, lane);
    return bit_cast<T>(words);
  }
}

// Within each run, then over a warp's lanes, then over the warps and the rounds. What lies past the
// tile's end comes last, so no identity is needed.
template <class Join, class T, class Rows, class Columns>
WS_INLINE Tile<T, Rows, Columns> scan_rows(Tile<T, Rows, Columns> tile, const Join& join) {
  constexpr int RUN = Columns::RUN, STEP = Columns::LANE_STEP, WARPS = Columns::WARPS;
  constexpr int ROUNDS = Columns::ROUNDS, RUNS = Rows::COUNT * ROUNDS;
  T* const at = tile.held.at;
  const auto precede = [&](int run, const T& before, bool exists) {
#pragma unroll
    for (int i = run * RUN; i < (run + 1) * RUN; ++i) at[i] = exists ? join(before, at[i]) : at[i];
  };
  // Each run's sum over this warp.
  T totals[RUNS];
  const int lane = Columns::lane();
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
#pragma unroll
    for (int i = run * RUN + 1; i < (run + 1) * RUN; ++i) at[i] = join(at[i - 1], at[i]);
    T through = at[(run + 1) * RUN - 1];
#pragma unroll
    for (int lanes = 1; lanes < Columns::LANES; lanes *= 2) {
      const T below = from_lane(through, lane_index() - lanes * STEP);
      if (lane >= lanes) through = join(below, through);
    }
    precede(run, from_lane(through, lane_index() - STEP), lane > 0);
    totals[run] = from_lane(through, lane_index() | (Columns::LANES - 1) * STEP);
  }

  T* shared = nullptr;
  const auto of_warps = [&](int run) {
    return shared + ((Rows::first() + Rows::offset(run / ROUNDS)) * ROUNDS + run % ROUNDS) * WARPS;
  };
  if constexpr (WARPS > 1) {
    shared = scratch<T, Rows::ROUNDS * Rows::SPAN * ROUNDS * WARPS>();
#pragma unroll
    for (int run = 0; run < RUNS; ++run)
      if (is_owner<Rows, Columns>() && lane == 0) of_warps(run)[Columns::warp()] = totals[run];
    sync_block();
  }
  T carried{};
#pragma unroll
  for (int run = 0; run < RUNS; ++run) {
    T before = carried;
#pragma unroll
    for (int warp = 0; warp < WARPS; ++warp) {
      if (warp == Columns::warp()) before = carried;
      const T total = WARPS > 1 ? of_warps(run)[warp] : totals[run];
      carried = run % ROUNDS == 0 && warp == 0 ? total : join(carried, total);
    }
    precede(run, before, run % ROUNDS > 0 || Columns::warp() > 0);
  }
  if constexpr (WARPS > 1) sync_block();
  return tile;
}

template <int AXIS = -1, class X, class Join>
WS_INLINE auto associative_scan(const X& x, const Join& join) {
  using T = Wide<ElementOf<X>>;
  const auto joined = [&](const T& a, const T& b) -> T { return join(a, b); };
  return along<AXIS>(cast<T>(x), [&](const auto& tile) {
    using Whole = Plain<decltype(to_tile(tile))>;
    // An accumulator's warps take turns with a thread's runs.
    if constexpr (ColumnsOf<Whole>::INNER > 1)
      return scan_rows(fit<Usual<RowsOf<Whole>, ColumnsOf<Whole>>>(tile), joined);
    else
      return scan_rows(tile, joined);
  });
}

template <int AXIS = -1, class X>
WS_INLINE auto cumsum(const X& x) {
  return associative_scan<AXIS>(cast<SumOf<X>>(x), [](auto a, auto b) { return a + b; });
}

template <int AXIS = -1, class X>
WS_INLINE auto cumprod(const X& x) {
  return associative_scan<AXIS>(x, [](auto a, auto b) { return a * b; });
}

}  // namespace language
