// A thread's part of a place. The address and the bounds are worked out once, so that an access by
// ranges adds a constant and compares 32 bits.
#pragma once
#include "language/tensor.cuh"

namespace language {

// The first of two indices gives the rows, if it is a vector.
template <class P>
WS_INLINE auto first_index(const P& place) {
  using Index = typename P::First::Index;
  if constexpr (!is_number<Index> && RowsOf<Index>::SIZE == 1)
    return trans(place.first.index);
  else
    return place.first.index;
}

// After it, a range gives the columns whichever way it lies.
template <class P>
WS_INLINE auto last_index(const P& place) {
  using Index = typename P::Last::Index;
  if constexpr (P::First::AXIS >= 0 && Of<Index>::KIND == Kind::range &&
                ColumnsOf<Index>::SIZE == 1)
    return Range<Absent, RowsOf<Index>>(place.last.index.start);
  else
    return place.last.index;
}

template <class P>
using FirstIndex = decltype(first_index(some<P>()));
template <class P>
using LastIndex = decltype(last_index(some<P>()));

// One index, in the layout L.
template <class L, class Index, Kind KIND = Of<Index>::KIND>
struct Cursor {
  static constexpr int64 origin = 0;
  const TileIn<ElementOf<Index>, Fitted<Index, L>> ids;
  const int64 extent;

  WS_INLINE Cursor(const Index& index, int64 extent) : ids(fit<L>(index)), extent(extent) {}
  WS_INLINE int64 offset(int r, int c) const { return ids.get(r, c); }
  WS_INLINE bool covers(int64 offset) const { return static_cast<uint64>(offset) < extent; }
};

template <class L, class Index>
struct Cursor<L, Index, Kind::range> {
  static_assert(Fitted<Index, L>::Rows::SIZE == RowsOf<Index>::SIZE &&
                    Fitted<Index, L>::Columns::SIZE == ColumnsOf<Index>::SIZE,
                "the tile's shape differs from that of the tensor's indices");
  static WS_INLINE int near(int64 x) { return x < 0 ? 0 : x > 1 << 30 ? 1 << 30 : x; }

  const int64 origin;
  const int start, end;

  WS_INLINE Cursor(const Index& index, int64 extent)
      : origin(index.template origin<typename L::Rows, typename L::Columns>()),
        start(near(-index.start) - static_cast<int>(origin - index.start)),
        end(near(extent - index.start) - static_cast<int>(origin - index.start)) {}
  WS_INLINE int offset(int r, int c) const {
    return Index::template offset<typename L::Rows, typename L::Columns>(r, c);
  }
  WS_INLINE bool covers(int offset) const { return (offset >= start) & (offset < end); }
};

template <class L, class Index>
struct Cursor<L, Index, Kind::number> {
  static constexpr int64 origin = 0;

  WS_INLINE Cursor(const Index&, int64) {}
  WS_INLINE int offset(int, int) const { return 0; }
  WS_INLINE bool covers(int) const { return true; }
};

template <class L, class P>
struct Window {
  using Rows = typename L::Rows;
  using Columns = typename L::Columns;
  using T = InMemory<Plain<typename P::Element>>;

  // Whether a thread's runs are neighbours along the tensor's last dimension.
  static constexpr bool HAS_RUNS = P::Last::AXIS == 0 && Of<LastIndex<P>>::KIND == Kind::range &&
                                   ColumnsOf<LastIndex<P>>::SIZE > 1 &&
                                   ColumnsOf<FirstIndex<P>>::SIZE == 1;
  static constexpr int WIDE = HAS_RUNS ? VECTOR<T, Columns> : 1;

  const P& place;
  const Cursor<L, FirstIndex<P>> first;
  const Cursor<L, LastIndex<P>> last;

  WS_INLINE explicit Window(const P& place)
      : place(place),
        first(first_index(place), place.first.extent),
        last(last_index(place), place.last.extent) {}

  // Whether each vector of WIDE elements is aligned, and all inside the tensor or all outside. The
  // whole block agrees on it.
  WS_INLINE bool is_wide() const {
    const int64 start = place.last.index.start, extent = place.last.extent;
    constexpr int LENGTH = RowsOf<LastIndex<P>>::SIZE * ColumnsOf<LastIndex<P>>::SIZE;
    return (place.base.alignment >= WIDE * sizeof(T)) & (start % WIDE == 0) &
           ((extent % WIDE == 0) | (start + LENGTH <= extent));
  }

  WS_INLINE bool has_row(int r, int c) const {
    return place.base.is_inside & Rows::holds(r) & first.covers(first.offset(r, c));
  }
  // Of the thread's element (r, c), or of the one that lies `further` along the last index.
  WS_INLINE bool covers(int r, int c, int further = 0) const {
    return has_row(r, c) & last.covers(last.offset(r, c) + further);
  }
  WS_INLINE bool has(int r, int c) const { return Columns::holds(c) & covers(r, c); }

  template <int V>
  WS_INLINE Bits<T, V>* at(int r, int c, int further = 0) const {
    const int64 step = V > 1 ? 1 : place.last.stride;
    const int64 row = (first.origin + first.offset(r, c)) * place.first.stride + last.origin * step;
    const auto element = place.base.data + row + (last.offset(r, c) + further) * step;
    return reinterpret_cast<Bits<T, V>*>(const_cast<Plain<typename P::Element>*>(element));
  }
};

}  // namespace language
