// Copies one operand of a pipeline to shared memory: by TMA if Hopper can, else in vectors, and
// element by element from a tensor that is not aligned.
#pragma once
#include "language/accumulator.cuh"
#include "language/window.cuh"

namespace language {

// The host's tensor maps have boxes of one panel and so many rows.
constexpr int BOX_ROWS = 64;

template <class Index>
constexpr int STEP_OF = 0;
template <int N>
constexpr int STEP_OF<Steps<N>> = N;

template <class P>
class Feed {
  using Source = InMemory<Plain<typename P::Element>>;
  using T = Multiplied<Source>;
  static constexpr int R = RowsOf<FirstIndex<P>>::SIZE, C = ColumnsOf<LastIndex<P>>::SIZE;
  static constexpr int RUN = 16 / sizeof(T);
  static_assert(P::First::AXIS >= 0 && ColumnsOf<FirstIndex<P>>::SIZE == 1 &&
                    Of<LastIndex<P>>::KIND == Kind::range && RowsOf<LastIndex<P>>::SIZE == 1,
                "a pipeline's place has a range or ids for its rows, and a range for its columns");
  static_assert(C % RUN == 0, "a row of a pipeline's tile is a multiple of 16 bytes");

  using L = Layout<typename Blocked<R, C, RUN>::Rows, typename Blocked<R, C, RUN>::Columns>;
  using Rows = typename L::Rows;
  using Columns = typename L::Columns;
  static constexpr bool HAS_IDS = Of<FirstIndex<P>>::KIND != Kind::range;
  static constexpr int ROW_STEP = STEP_OF<typename P::First::Index>;
  static constexpr int COLUMN_STEP = STEP_OF<typename P::Last::Index>;
  static constexpr bool IS_COPY = is_same<T, Source> && P::Last::AXIS == 0;

  // Ids move to the threads that need them only once.
  static WS_INLINE auto with_own_ids(const P& place) {
    if constexpr (HAS_IDS) {
      const auto ids = fit<L>(first_index(place));
      using First = Dimension<Plain<decltype(ids)>, P::First::AXIS>;
      return Place<typename P::Element, P::IS_SYMMETRIC, First, typename P::Last>{
          place.base, {ids, place.first.extent, place.first.stride}, place.last};
    } else {
      return place;
    }
  }
  using Own = decltype(with_own_ids(some<P>()));
  using W = Window<L, Own>;

 public:
  using Buffer = Shared<T, R, C>;
  // One that does not is loaded once.
  static constexpr bool ADVANCES = ROW_STEP + COLUMN_STEP > 0;
  static constexpr bool SUITS_TMA = HAS_WARPGROUPS && IS_COPY && !HAS_IDS && P::First::AXIS == 1 &&
                                    R % BOX_ROWS == 0 && C * sizeof(T) % PANEL_BYTES == 0 &&
                                    sizeof(T) <= 2 && !is_same<typename P::Element, Source>;

  WS_INLINE explicit Feed(const P& place) : place(with_own_ids(place)) {}

  WS_INLINE bool is_mapped() const {
    if constexpr (SUITS_TMA) {
      const auto is_near = [](int64 start) { return start > -(1 << 30) && start < (1 << 30); };
      return (place.base.map != nullptr) & (place.last.index.start % RUN == 0) &
             is_near(place.first.index.start) & is_near(place.last.index.start);
    } else {
      return false;
    }
  }

#ifdef WS_HAS_WARPGROUPS
  // For one thread.
  WS_INLINE void load_boxes(int step, const Buffer& to, Barrier& done) const {
    if constexpr (SUITS_TMA) {
      const int row = place.first.index.start + step * ROW_STEP;
      const int column = place.last.index.start + step * COLUMN_STEP;
      const int batch = place.base.is_inside ? place.base.map_batch : -1;
#pragma unroll
      for (int i = 0; i < R / BOX_ROWS * Buffer::PANELS; ++i) {
        const int down = i / Buffer::PANELS * BOX_ROWS;
        const int across = i % Buffer::PANELS * PANEL_BYTES / sizeof(T);
        load_box(to.bytes + Buffer::offset(down, across), *place.base.map,
                 {column + across, row + down, batch}, done);
      }
    }
  }
#endif

  // For the whole block. Until `land`, AMD holds the vectors in registers and NVIDIA needs the
  // buffer.
  WS_INLINE void start(int step, const Buffer& to) {
    const Own now = at(step);
    const W window(now);
    if constexpr (IS_COPY && !SUITS_TMA) {
      if (__builtin_expect(window.is_wide(), true)) {
        for_each_run([&](int run, int r, int c) {
          const bool has = window.has(r, c);
          const void* const from = window.template at<RUN>(r, c);
          transfers[run].start(&run_at(to, r, c), has ? from : place.base.data, has ? 16 : 0);
        });
        return;
      }
    }
    if constexpr (MIN_STAGES > 1) copy_elements(window, to);
  }

  WS_INLINE void land(int step, const Buffer& to) const {
    if constexpr (MIN_STAGES == 1) {
      const Own now = at(step);
      const W window(now);
      if (IS_COPY && window.is_wide())
        for_each_run([&](int run, int r, int c) { transfers[run].land(&run_at(to, r, c)); });
      else
        copy_elements(window, to);
    }
  }

 private:
  static constexpr int RUNS = Rows::COUNT * Columns::ROUNDS;

  WS_INLINE Own at(int step) const {
    Own moved = place;
    if constexpr (ROW_STEP > 0) moved.first.index.start += int64{step} * ROW_STEP;
    moved.last.index.start += int64{step} * COLUMN_STEP;
    return moved;
  }

  static WS_INLINE Bits<T, RUN>& run_at(const Buffer& to, int r, int c) {
    return to.template at<RUN>(Rows::first() + Rows::offset(r),
                               Columns::first() + Columns::offset(c));
  }

  // Only ids need the loop to be unrolled, since they lie in registers.
  template <bool IS_ROLLED = false, class F>
  static WS_INLINE void for_each_run(const F& f) {
    if (!is_owner<Rows, Columns>()) return;
    constexpr int UNROLLED = IS_ROLLED ? 1 : RUNS;
#pragma unroll UNROLLED
    for (int run = 0; run < RUNS; ++run) {
      const int r = run / Columns::ROUNDS, c = run % Columns::ROUNDS * RUN;
      if (Rows::holds(r) && Columns::holds(c)) f(run, r, c);
    }
  }

  static WS_INLINE void copy_elements(const W& window, const Buffer& to) {
    for_each_run<!HAS_IDS>([&](int, int r, int c) {
      Tile<Source, Absent, Axis<RUN, RUN>> run{};
#pragma unroll
      for (int i = 0; i < RUN; ++i) {
        Bits<Source, 1> bits{};
        vendor::load_if(window.covers(r, c, i), window.template at<1>(r, c, i), bits);
        run.held.template set_bits<1>(i, bits);
      }
      run_at(to, r, c) = converted<T>(run).held.template bits<RUN>(0);
    });
  }

  const Own place;
  Transfer transfers[RUNS];
};

}  // namespace language
