// Runs a user's epilogue on the built-in GEMM's accumulators. gemm/epilogue.cuh describes a
// fragment.
#pragma once
#include "language/tile.cuh"

namespace language {

namespace types {

// COUNT of a thread's rows or columns, from FIRST on. The range of indices that goes with it starts
// at the thread's own first, so the axis needs no more than offsets.
template <class Fragment, bool IS_ROWS, int FIRST, int COUNT_, bool IS_REHEARSAL_>
struct FragmentAxis {
  // Only its being above 1 matters. Rows and columns differ, so that they cannot be mixed up.
  static constexpr int SIZE = IS_ROWS ? 1 << 10 : 1 << 11, COUNT = COUNT_, THREAD_BITS = 0;
  static constexpr int LANES = 1, LANE_STEP = 1, INNER = 1, WARPS = 1;
  static constexpr bool IS_FREE = false, IS_FRAGMENT = true, IS_REHEARSAL = IS_REHEARSAL_;

  static WS_INLINE int first() { return 0; }
  static WS_CONSTEXPR int offset(int i) {
    return IS_ROWS ? Fragment::row_offset(FIRST + i) : Fragment::column_offset(FIRST + i);
  }
  static WS_INLINE bool holds(int) { return true; }

  static WS_CONSTEXPR int longest_run() {
    int run = 1;
    while (run < 8 && COUNT % (2 * run) == 0 && offset(2 * run - 1) == offset(0) + 2 * run - 1) run *= 2;
    return run;
  }
  static constexpr int RUN = longest_run();
};

}  // namespace types

// Calls `f` with the axes of each part of a fragment. A part is small enough that what the epilogue
// loads for it fits the registers beside the accumulators.
template <class Fragment, bool IS_REHEARSAL, int MOST, int ROW = 0, int COLUMN = 0, class F>
WS_INLINE void for_each_part(const F& f) {
  if constexpr (ROW < Fragment::ROWS) {
    constexpr int WIDTH = ws::min(Fragment::COLUMNS, MOST), COLUMNS = ws::min(Fragment::COLUMNS - COLUMN, WIDTH);
    constexpr int ROWS = ws::min(Fragment::ROWS - ROW, MOST / WIDTH);
    f(Layout<FragmentAxis<Fragment, true, ROW, ROWS, IS_REHEARSAL>,
             FragmentAxis<Fragment, false, COLUMN, COLUMNS, IS_REHEARSAL>>{},
      ROW, COLUMN);
    constexpr bool ENDS_ROWS = COLUMN + COLUMNS == Fragment::COLUMNS;
    for_each_part<Fragment, IS_REHEARSAL, MOST, ENDS_ROWS ? ROW + ROWS : ROW,
                  ENDS_ROWS ? 0 : COLUMN + COLUMNS>(f);
  }
}

// `epilogue` takes the sums, up's sums, and the indices of the rows and columns. In a rehearsal its
// loads only prefetch, and nothing else of it is left in the code.
template <bool IS_REHEARSAL, int MATRICES, class Fragment, class Epilogue>
WS_INLINE void run_epilogue(Fragment& acc, int64 first_row, int64 first_column, const Epilogue& epilogue) {
  constexpr int MOST = Fragment::ROWS * Fragment::COLUMNS * MATRICES > 128 ? 16 : 32;
  for_each_part<Fragment, IS_REHEARSAL, MOST>([&](auto layout, int row, int column) {
    using L = decltype(layout);
    using Columns = typename L::Columns;
    TileIn<fp32, L> sums[2] = {};
#pragma unroll
    for (int i = 0; i < (IS_REHEARSAL ? 0 : MATRICES * sums[0].COUNT); ++i) {
      const int place = i / MATRICES;
      sums[i % MATRICES].held.set(
          place, acc.at(i % MATRICES, row + place / Columns::COUNT, column + place % Columns::COUNT));
    }
    const auto result = converted<fp32>(
        broadcast<L>(epilogue(sums[0], sums[1], Range<typename L::Rows, Unit>(first_row + acc.row(0)),
                              Range<Absent, Columns>(first_column + acc.column(0)))));
#pragma unroll
    for (int i = 0; i < (IS_REHEARSAL ? 0 : result.COUNT); ++i)
      acc.at(0, row + i / Columns::COUNT, column + i % Columns::COUNT) = result.held.get(i);
  });
}

}  // namespace language
