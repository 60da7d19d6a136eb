// Loads and stores. Whether they can be wide is decided as the kernel runs, so neither a tensor's
// length nor its strides make a variant.
#pragma once
#include "language/operators.cuh"
#include "language/window.cuh"

namespace language {

template <class P>
constexpr bool is_one_element = P::Last::AXIS < 0;

template <int V, class W, class Mask>
WS_INLINE auto read_vectors(const W& window, const Mask& mask,
                            Tile<typename W::T, typename W::Rows, typename W::Columns> tile) {
#pragma unroll
  for (int i = 0; i < tile.COUNT; i += V) {
    const int r = i / W::Columns::COUNT, c = i % W::Columns::COUNT;
    auto bits = tile.held.template bits<V>(i);
    vendor::load_if(window.has(r, c) & mask(r, c), window.template at<V>(r, c), bits);
    tile.held.template set_bits<V>(i, bits);
  }
  return tile;
}

// Moves each vector's elements down by one, and puts what `last` gives for it on top. A loop that
// is not unrolled can so go through them. Unrolled, this rare path would be most of a kernel's
// code.
template <int V, class Values, class Last>
WS_INLINE void shift_vectors(Values& tile, const Last& last) {
#pragma unroll
  for (int i = 0; i < tile.COUNT; i += V) {
    const auto top = last(i / ColumnsOf<Values>::COUNT, i % ColumnsOf<Values>::COUNT,
                          tile.held.template bits<1>(i));
    tile.held.template shift<V>(i, top);
  }
}

// Each turn of that loop waits for its loads, so a thread with few elements reads them all at once.
constexpr int MOST_UNROLLED = 16;

template <class W, class Values, class Mask>
WS_INLINE Values read_unaligned(const W& window, const Mask& mask, Values tile) {
#pragma unroll 1
  for (int j = 0; j < W::WIDE; ++j)
    shift_vectors<W::WIDE>(tile, [&](int r, int c, auto bits) {
      vendor::load_if(W::Columns::holds(c) & window.covers(r, c, j) & mask(r, c),
                      window.template at<1>(r, c, j), bits);
      return bits;
    });
  return tile;
}

// Four lanes of an NVIDIA accumulator hold two columns of every eight. If each holds eight
// neighbours of every 32 instead, it can move 16 bytes at once. This is that axis, or void.
template <class Columns>
struct LongRuns {
  using Type =
      Either<Columns::RUN == 2 && Columns::LANES == 4 && Columns::LANE_STEP == 1 &&
                 Columns::SIZE % (32 * Columns::WARPS) == 0 &&
                 (Columns::WARPS == 1 || Columns::INNER % 4 == 0),
             AxisOf<Columns::SIZE, 8, 4, 1, Columns::INNER / 4, Columns::WARPS, Columns::WARP_STEP>,
             void>;
};

template <class Columns>
using WithLongRuns = typename LongRuns<Columns>::Type;
template <class T, class Columns>
constexpr bool HAS_SHORT_RUNS = sizeof(T) == 2 && !is_same<WithLongRuns<Columns>, void>;

// From either of those axes to the other.
template <class To, class T, class Rows, class Columns>
WS_INLINE Tile<T, Rows, To> transposed_in_quads(const Tile<T, Rows, Columns>& tile) {
  Tile<T, Rows, To> result;
  result.held = tile.held;
  uint32* const words = result.held.words;
#pragma unroll
  for (int bit = 1; bit < 4; bit *= 2) {
    const bool is_upper = (lane_index() & bit) != 0;
#pragma unroll
    for (int i = 0; i < tile.COUNT / 2; ++i) {
      if (i & bit) continue;
      const uint32 low = words[i], high = words[i + bit];
      const uint32 other = ws::shuffle_xor(is_upper ? low : high, bit);
      words[i] = is_upper ? other : low;
      words[i + bit] = is_upper ? high : other;
    }
  }
  return result;
}

// Has the L2 cache fetch what a later load will want.
template <class W>
WS_INLINE void prefetch_window(const W& window) {
  using Columns = typename W::Columns;
  constexpr int LINE = 64 / sizeof(typename W::T);
#pragma unroll
  for (int i = 0; i < W::Rows::COUNT * Columns::COUNT; ++i) {
    const int r = i / Columns::COUNT, c = i % Columns::COUNT;
    const bool starts_line = c == 0 || Columns::offset(c) / LINE != Columns::offset(c - 1) / LINE;
    if (starts_line && window.has(r, c)) prefetch_far(window.template at<1>(r, c));
  }
}

template <class L, class P, class Mask, class Other>
WS_INLINE auto read_tile(const P& place, const Mask& mask, const Other& other) {
  using W = Window<L, P>;
  using Columns = typename L::Columns;
  const W window(place);
  const auto wanted = fit<L>(mask);
  const auto others = converted<typename W::T>(broadcast<L>(other));
  const auto each = [&](int r, int c) { return wanted.get(r, c); };
  auto tile = others;
  if constexpr (Columns::IS_REHEARSAL || L::Rows::IS_REHEARSAL) {
    prefetch_window(window);
  } else if constexpr (W::WIDE == 1) {
    tile = read_vectors<1>(window, each, others);
  } else {
    // What is inside the tensor can be read, wanted or not.
    constexpr bool IS_BY_ROW = ColumnsOf<Mask>::SIZE == 1;
    const auto by_row = [&](int r, int) { return !IS_BY_ROW || each(r, 0); };
    if (__builtin_expect(window.is_wide(), true))
      tile = read_vectors<W::WIDE>(window, by_row, others);
    else if constexpr (others.COUNT <= MOST_UNROLLED)
      tile = read_vectors<1>(window, by_row, others);
    else
      tile = read_unaligned(window, by_row, others);
#pragma unroll
    for (int i = 0; i < (IS_BY_ROW ? 0 : tile.COUNT); ++i)
      if (!each(i / Columns::COUNT, i % Columns::COUNT)) tile.held.set(i, others.held.raw(i));
  }
  return tile;
}

// What lies outside the tensor, or where `mask` is false, loads as `other`.
template <class P, class Mask = bool, class Other = Plain<typename P::Element>>
WS_INLINE auto load(const P& place, const Mask& mask = true, const Other& other = {}) {
  static_assert(is_same<ElementOf<Mask>, bool>, "a load takes a mask first, and then `other`");
  using Element = Plain<typename P::Element>;
  using L = Common<FirstIndex<P>, LastIndex<P>>;
  using Columns = typename L::Columns;
  if constexpr (is_one_element<P>) {
    static_assert(is_number<Mask> && is_number<Other>,
                  "one element takes one mask and one `other`");
    Wide<Element> value = convert<Wide<Element>>(other);
    if (place.base.is_inside && mask) value = convert<Wide<Element>>(*place.base.data);
    return value;
  } else if constexpr (Window<L, P>::HAS_RUNS && HAS_SHORT_RUNS<Element, Columns> &&
                       ColumnsOf<Mask>::SIZE == 1 && is_number<Other>) {
    using Long = Layout<typename L::Rows, WithLongRuns<Columns>>;
    return transposed_in_quads<Columns>(read_tile<Long>(place, mask, cast<Element>(other)));
  } else {
    return converted<Element>(read_tile<L>(place, mask, cast<Element>(other)));
  }
}

template <int V, class W, class Values, class Mask>
WS_INLINE void write_vectors(const W& window, const Values& tile, const Mask& mask) {
#pragma unroll
  for (int i = 0; i < tile.COUNT; i += V) {
    const int r = i / W::Columns::COUNT, c = i % W::Columns::COUNT;
    vendor::store_if(window.has(r, c) & mask.get(r, c), window.template at<V>(r, c),
                     tile.held.template bits<V>(i));
  }
}

template <class W, class Values, class Mask>
WS_INLINE void write_unaligned(const W& window, Values tile, const Mask& mask) {
#pragma unroll 1
  for (int j = 0; j < W::WIDE; ++j)
    shift_vectors<W::WIDE>(tile, [&](int r, int c, auto bits) {
      vendor::store_if(W::Columns::holds(c) & window.covers(r, c, j) & mask.get(r, 0),
                       window.template at<1>(r, c, j), bits);
      return bits;
    });
}

// Each warp has its own part, so unlike `scratch` it needs no barrier of the block.
template <int BYTES>
WS_INLINE uint8* runs_of_threads() {
  __shared__ __align__(16) uint8 runs[THREADS * BYTES];
  return runs;
}

// For a warp that lies within one row which is not aligned. Its lanes deal out their runs again, so
// that neighbours write neighbouring elements; a sector would otherwise be written RUN times.
template <class W, class Values, class Mask>
WS_INLINE void write_dealt(const W& window, const Values& tile, const Mask& mask) {
  using T = typename W::T;
  using Columns = typename W::Columns;
  constexpr int RUN = Columns::RUN, V = W::WIDE,
                UNROLLED = Values::COUNT <= MOST_UNROLLED ? RUN : 1;
  const auto own =
      reinterpret_cast<Bits<T, 1>*>(runs_of_threads<RUN * sizeof(T)>()) + thread_index() * RUN;
  // A lane's first element lies so far before its own run.
  const int back = lane_index() * (RUN - 1);
#pragma unroll
  for (int i = 0; i < tile.COUNT; i += RUN) {
    const int r = i / Columns::COUNT, c = i % Columns::COUNT;
#pragma unroll
    for (int j = 0; j < RUN; j += V)
      *reinterpret_cast<Bits<T, V>*>(own + j) = tile.held.template bits<V>(i + j);
    sync_warp();
    // Positions count from the first that is stored, so that one comparison checks both ends.
    const int start = window.last.start;
    const int row_end = window.last.offset(r, 0) + Columns::SIZE - Columns::first();
    const int length = ws::max(ws::min(window.last.end, row_end) - start, 0);
    const uint32 stored = (window.has_row(r, c) & mask.get(r, 0)) ? length : 0;
    uint32 position = window.last.offset(r, c) - back - start;
    auto element = window.template at<1>(r, c, -back);
#pragma unroll UNROLLED
    for (int j = 0; j < RUN; ++j) {
      vendor::store_if(position < stored, element, own[j * WARP_SIZE - back]);
      position += WARP_SIZE;
      element += WARP_SIZE * window.place.last.stride;
    }
    sync_warp();
  }
}

// The values in the shape of the place. A column may stand for a vector.
template <class P, class X>
WS_INLINE auto oriented(const X& x) {
  using Whole = Shape<FirstIndex<P>, LastIndex<P>>;
  if constexpr (Whole::Rows::SIZE == 1 && RowsOf<X>::SIZE > 1 && ColumnsOf<X>::SIZE == 1)
    return trans(x);
  else
    return x;
}

// The layout in which values X go to the place P.
template <class P, class X>
struct Destination {
  using Whole = Shape<FirstIndex<P>, LastIndex<P>>;
  static_assert(is_same<typename P::Element, Plain<typename P::Element>>,
                "this tensor is declared const");
  static_assert(RowsOf<X>::SIZE <= Whole::Rows::SIZE && ColumnsOf<X>::SIZE <= Whole::Columns::SIZE,
                "the tile's shape differs from that of the tensor's indices");
  using Own = Common<X, FirstIndex<P>, LastIndex<P>>;
  using Rows = typename Own::Rows;
  using Columns = typename Own::Columns;
  // A transposed tile has its neighbours down the columns.
  static constexpr bool IS_COALESCED =
      Rows::SIZE == 1 || Columns::SIZE == 1 ||
      (Rows::RUN == 1 && (Columns::LANE_STEP == 1 || Columns::RUN > 2));
  using Type = Either<IS_COALESCED, Own, Usual<Rows, Columns>>;
};

template <class P, class T, class Rows, class Columns, class Mask>
WS_INLINE void write_tile(const P& place, const Tile<T, Rows, Columns>& tile, const Mask& mask) {
  using L = Layout<Rows, Columns>;
  using W = Window<L, P>;
  const W window(place);
  const auto wanted = fit<L>(mask);
  if (!is_owner<Rows, Columns>()) return;
  if constexpr (W::WIDE == 1) {
    write_vectors<1>(window, tile, wanted);
  } else {
    bool is_wide = window.is_wide();
    if constexpr (ColumnsOf<Mask>::SIZE > 1) {
#pragma unroll
      for (int i = 0; i < wanted.COUNT; ++i)
        is_wide &= wanted.held.get(i) == wanted.held.get(i / W::WIDE * W::WIDE);
    }
    if (__builtin_expect(is_wide, true))
      write_vectors<W::WIDE>(window, tile, wanted);
    else if constexpr (ColumnsOf<Mask>::SIZE > 1)
      write_vectors<1>(window, tile, wanted);
    else if constexpr (Columns::LANES == WARP_SIZE)
      write_dealt(window, tile, wanted);
    else
      write_unaligned(window, tile, wanted);
  }
}

// Converts to the tensor's type. Nothing is stored outside the tensor, or where `mask` is false.
template <class P, class X, class Mask = bool>
WS_INLINE void store(const P& place, const X& values, const Mask& mask = true) {
  static_assert(is_same<ElementOf<Mask>, bool>, "a mask is a bool, or a tile of them");
  using Element = Plain<typename P::Element>;
  const auto stored = cast<InMemory<Element>>(cast<Element>(oriented<P>(values)));
  using L = typename Destination<P, Plain<decltype(stored)>>::Type;
  using Columns = typename L::Columns;
  const auto tile = broadcast<L>(stored);
  if constexpr (Window<L, P>::HAS_RUNS && HAS_SHORT_RUNS<Element, Columns> &&
                ColumnsOf<Mask>::SIZE == 1)
    write_tile(place, transposed_in_quads<WithLongRuns<Columns>>(tile), oriented<P>(mask));
  else
    write_tile(place, tile, oriented<P>(mask));
}

}  // namespace language
