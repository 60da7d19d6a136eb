// Which thread holds which elements of a tile. A layout is an axis for the rows and one for the
// columns. Threads that differ only in bits of their index which neither axis uses hold copies.
#pragma once
#include "language/elements.cuh"
// clang-format off
#include "language/{{vendor}}.cuh"
// clang-format on

namespace language {

// clang-format off
constexpr int THREADS = {{threads}};
// Neighbouring elements that a thread moves at once. It follows the first tensor's type.
constexpr int LONGEST_RUN = {{longest_run}};
// clang-format on
constexpr int BLOCK_WARPS = THREADS / WARP_SIZE;

WS_INLINE int thread_index() { return vendor::thread(); }
WS_INLINE int lane_index() { return vendor::thread() % WARP_SIZE; }

WS_CONSTEXPR int next_power_of_two(int x) {
  int power = 1;
  while (power < x) power *= 2;
  return power;
}

namespace types {

// From its fastest digit up, a position is: a run within the thread, the lane, INNER more runs
// within the thread, the warp, and as many rounds as SIZE needs. A step is the distance between
// neighbours along this axis, in lanes or in warps.
template <int SIZE_, int RUN_ = 1, int LANES_ = 1, int LANE_STEP_ = 1, int INNER_ = 1,
          int WARPS_ = 1, int WARP_STEP_ = 1>
struct Axis {
  static_assert(SIZE_ > 0, "a tile has at least one element");
  static constexpr int SIZE = SIZE_, RUN = RUN_, LANES = LANES_, LANE_STEP = LANE_STEP_,
                       INNER = INNER_, WARPS = WARPS_, WARP_STEP = WARP_STEP_;
  static constexpr int SPAN = RUN * LANES * INNER * WARPS, ROUNDS = ceil_div(SIZE, SPAN);
  static constexpr int COUNT = ROUNDS * INNER * RUN;
  static constexpr int THREAD_BITS = (LANES - 1) * LANE_STEP | (WARPS - 1) * WARP_STEP * WARP_SIZE;
  static constexpr bool IS_FREE = false, IS_FRAGMENT = false, IS_REHEARSAL = false;

  static WS_INLINE int lane() { return vendor::thread() / LANE_STEP % LANES; }
  static WS_INLINE int warp() { return vendor::thread() / (WARP_STEP * WARP_SIZE) % WARPS; }
  // The position of a thread's i-th element is first() + offset(i).
  static WS_INLINE int first() { return (warp() * INNER * LANES + lane()) * RUN; }
  static WS_CONSTEXPR int offset(int i) {
    return i / (RUN * INNER) * SPAN + i / RUN % INNER * LANES * RUN + i % RUN;
  }
  // The last round may reach past the end.
  static WS_INLINE bool holds(int i) {
    return (i / (RUN * INNER) + 1) * SPAN <= SIZE || first() + offset(i) < SIZE;
  }
};

// The rows of a tile of one dimension, and both axes of a number.
struct Absent : Axis<1> {};

// An axis of indices, which any thread can work out. It takes the layout of what it meets.
template <int SIZE_>
struct Free {
  static_assert(SIZE_ > 0, "a tile has at least one element");
  static constexpr int SIZE = SIZE_, THREAD_BITS = 0;
  static constexpr bool IS_FREE = true;
};

template <class Rows_, class Columns_>
struct Layout {
  using Rows = Rows_;
  using Columns = Columns_;
};

}  // namespace types

using Unit = Axis<1>;

// Equal arrangements get equal types.
template <int SIZE, int RUN, int LANES, int LANE_STEP, int INNER, int WARPS, int WARP_STEP>
using AxisOf = Axis<SIZE, RUN, LANES, LANES == 1 ? 1 : LANE_STEP, WARPS == 1 ? 1 : INNER, WARPS,
                    WARPS == 1 ? 1 : WARP_STEP>;

WS_CONSTEXPR int run_along(int columns) {
  // A run of 8 is not worth idle warps.
  const bool idles = columns > 8 * WARP_SIZE && columns < 8 * THREADS;
  return power_of_two_factor(columns, idles ? 4 : LONGEST_RUN);
}

// Threads go along a row first. The columns' axis does not depend on R, so a vector combines with
// the rows of any tile where it lies.
template <int R, int C, int RUN = run_along(C)>
struct Blocked {
  static constexpr int ACROSS = ws::min(next_power_of_two(C / RUN), THREADS);
  static constexpr int LANES = ws::min(ACROSS, WARP_SIZE), WARPS = ACROSS / LANES;
  static constexpr int DOWN = ws::min(next_power_of_two(R), THREADS / ACROSS);
  static constexpr int LANES_DOWN = ws::min(DOWN, WARP_SIZE / LANES);
  using Rows = AxisOf<R, 1, LANES_DOWN, LANES, 1, DOWN / LANES_DOWN, WARPS>;
  using Columns = AxisOf<C, RUN, LANES, 1, 1, WARPS, 1>;
};

// The usual layout for a shape. A column lies as a row of its length does.
template <class Rows, class Columns, int R = Rows::SIZE, int C = Columns::SIZE>
using Usual =
    Layout<Either<is_same<Rows, Absent>, Absent,
                  Either<C == 1, typename Blocked<1, R>::Columns, typename Blocked<R, C>::Rows>>,
           Either<is_same<Columns, Absent>, Absent, typename Blocked<R, C>::Columns>>;

// The axes as they are, unless one is free or they need the same threads.
template <class Rows, class Columns>
using Settled =
    Either<Rows::IS_FREE || Columns::IS_FREE || (Rows::THREAD_BITS & Columns::THREAD_BITS) != 0,
           Usual<Rows, Columns>, Layout<Rows, Columns>>;

// True in one of the threads that hold the same elements.
template <class Rows, class Columns>
WS_INLINE bool is_owner() {
  return (thread_index() & (THREADS - 1) & ~(Rows::THREAD_BITS | Columns::THREAD_BITS)) == 0;
}

// Shared memory for one step of the whole block, which ends with a barrier. Steps of about one size
// take the same bytes.
template <int BYTES>
WS_INLINE uint8* scratch_of_size() {
  __shared__ __align__(16) uint8 scratch[BYTES];
  return scratch;
}

template <class T, int COUNT>
WS_INLINE T* scratch() {
  return reinterpret_cast<T*>(scratch_of_size<next_power_of_two(COUNT * sizeof(T))>());
}

WS_INLINE int64 program_id(int axis = 0) { return vendor::block(axis); }
WS_INLINE int64 num_programs(int axis = 0) { return block_count(axis); }

}  // namespace language
