// Runs a user's epilogue on the built-in GEMM's accumulators. gemm/epilogue.cuh describes a
// fragment.
#pragma once
#include "language/memory.cuh"

namespace language {

namespace types {

// COUNT of a thread's rows or columns, from FIRST on. The range of indices that goes with it starts
// at the thread's own first, or at that of its quad, so the axis needs little more than offsets.
template <class Fragment, bool IS_ROWS, int FIRST, int COUNT_, bool IS_REHEARSAL_,
          bool IS_LONG = false>
struct FragmentAxis {
  // Only its being above 1 matters. Rows and columns differ, so that they cannot be mixed up.
  static constexpr int SIZE = IS_ROWS ? 1 << 10 : 1 << 11, COUNT = COUNT_, THREAD_BITS = 0;
  static constexpr bool IS_FREE = false, IS_FRAGMENT = true, IS_REHEARSAL = IS_REHEARSAL_;
  static constexpr bool HAS_QUADS = !IS_ROWS && COUNT % 8 == 0 && Fragment::column_offset(1) == 1 &&
                                    Fragment::column_offset(2) == 8;

  static WS_INLINE int first() { return HAS_QUADS ? lane_index() % 4 * (IS_LONG ? 8 : 2) : 0; }
  static WS_CONSTEXPR int offset(int i) {
    return IS_ROWS   ? Fragment::row_offset(FIRST + i)
           : IS_LONG ? Fragment::column_offset(FIRST + i / 8 * 8) + i % 8
                     : Fragment::column_offset(FIRST + i);
  }
  static WS_INLINE bool holds(int) { return true; }

  static WS_CONSTEXPR int longest_run() {
    int run = 1;
    while (run < 8 && COUNT % (2 * run) == 0 && offset(2 * run - 1) == offset(0) + 2 * run - 1)
      run *= 2;
    return run;
  }
  static constexpr int RUN = longest_run();
};

}  // namespace types

template <class Fragment, bool IS_ROWS, int FIRST, int COUNT, bool IS_REHEARSAL>
struct LongRuns<FragmentAxis<Fragment, IS_ROWS, FIRST, COUNT, IS_REHEARSAL>> {
  using Long = FragmentAxis<Fragment, IS_ROWS, FIRST, COUNT, IS_REHEARSAL, true>;
  using Type = Either<Long::HAS_QUADS && !IS_REHEARSAL, Long, void>;
};

// Calls `f` with the axes of each part of a fragment. A part is small enough that what the epilogue
// loads for it fits the registers beside the accumulators.
template <class Fragment, bool IS_REHEARSAL, int MOST, int ROW = 0, int COLUMN = 0, class F>
WS_INLINE void for_each_part(const F& f) {
  if constexpr (ROW < Fragment::ROWS) {
    constexpr int WIDTH = ws::min(Fragment::COLUMNS, MOST),
                  COLUMNS = ws::min(Fragment::COLUMNS - COLUMN, WIDTH);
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
WS_INLINE void run_epilogue(Fragment& acc, int64 first_row, int64 first_column,
                            const Epilogue& epilogue) {
  constexpr int MOST = Fragment::ROWS * Fragment::COLUMNS * MATRICES > 128 ? 32 : 64;
  for_each_part<Fragment, IS_REHEARSAL, MOST>([&](auto layout, int row, int column) {
    using L = decltype(layout);
    using Columns = typename L::Columns;
    TileIn<fp32, L> sums[2] = {};
#pragma unroll
    for (int i = 0; i < (IS_REHEARSAL ? 0 : MATRICES * sums[0].COUNT); ++i) {
      const int place = i / MATRICES;
      sums[i % MATRICES].held.set(place, acc.at(i % MATRICES, row + place / Columns::COUNT,
                                                column + place % Columns::COUNT));
    }
    const auto result = converted<fp32>(broadcast<L>(
        epilogue(sums[0], sums[1], Range<typename L::Rows, Unit>(first_row + acc.row(0)),
                 Range<Absent, Columns>(first_column + acc.column(0) - Columns::first()))));
#pragma unroll
    for (int i = 0; i < (IS_REHEARSAL ? 0 : result.COUNT); ++i)
      acc.at(0, row + i / Columns::COUNT, column + i % Columns::COUNT) = result.held.get(i);
  });
}

}  // namespace language
