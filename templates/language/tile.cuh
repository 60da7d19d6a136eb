// The values of the language. A tile lies in registers. A range or a formula is worked out only
// where it is used, in the layout that is wanted there.
#pragma once
#include "language/layout.cuh"

namespace language {

// What COUNT neighbouring elements are moved as.
template <class T, int COUNT, int BYTES = sizeof(T) * COUNT>
using Bits =
    Either<BYTES == 1, uint8,
           Either<BYTES == 2, uint16,
                  Either<is_narrow<T>, Vector<uint32, (BYTES + 3) / 4>, Vector<T, COUNT>>>>;

// Memory holds a bool as a byte.
template <class T>
using InMemory = Either<is_same<T, bool>, uint8, T>;

enum class Kind { number, tile, range, formula, accumulator };

namespace types {

template <class T, int COUNT, bool IS_PACKED = is_narrow<T>>
struct Registers {
  // AMD's compiler would keep a struct of one bool in memory.
  T at[COUNT + (COUNT == 1 && is_same<T, bool>)];

  WS_INLINE T get(int i) const { return at[i]; }
  WS_INLINE T raw(int i) const { return at[i]; }
  WS_INLINE void set(int i, T value) { at[i] = value; }

  template <int V>
  WS_INLINE Vector<T, V> bits(int i) const {
    Vector<T, V> vector;
#pragma unroll
    for (int j = 0; j < V; ++j) vector.at[j] = at[i + j];
    return vector;
  }

  template <int V>
  WS_INLINE void set_bits(int i, const Vector<T, V>& vector) {
#pragma unroll
    for (int j = 0; j < V; ++j) at[i + j] = vector.at[j];
  }

  // Drops the i-th element, moves the next V - 1 down, and puts `top` after them.
  template <int V>
  WS_INLINE void shift(int i, const Vector<T, 1>& top) {
#pragma unroll
    for (int j = i; j < i + V; ++j) at[j] = j + 1 < i + V ? at[j + 1] : top.at[0];
  }
};

// Narrow elements stay as they were loaded. So a load does not wait for its data, and a copy is
// exact.
template <class T, int COUNT>
struct Registers<T, COUNT, true> {
  static constexpr int EACH = 4 / sizeof(T), WIDTH = 8 * sizeof(T);
  uint32 words[ceil_div(COUNT, EACH)] = {};

  WS_INLINE Wide<T> get(int i) const {
    // The compiler would take two instructions for an upper half.
    if constexpr (is_same<T, bf16>)
      return bit_cast<float>(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
    else
      return convert<Wide<T>>(raw(i));
  }
  WS_INLINE T raw(int i) const { return bit_cast<T>(bits<1>(i)); }
  WS_INLINE void set(int i, T value) { set_bits<1>(i, bit_cast<Bits<T, 1>>(value)); }

  template <int V>
  WS_INLINE Bits<T, V> bits(int i) const {
    if constexpr (V < EACH) {
      return words[i / EACH] >> i % EACH * WIDTH;
    } else {
      Bits<T, V> vector;
#pragma unroll
      for (int j = 0; j < V / EACH; ++j) vector.at[j] = words[i / EACH + j];
      return vector;
    }
  }

  template <int V>
  WS_INLINE void set_bits(int i, const Bits<T, V>& vector) {
    if constexpr (V < EACH) {
      const uint32 shift = i % EACH * WIDTH, mask = (1u << V * WIDTH) - 1;
      words[i / EACH] = (words[i / EACH] & ~(mask << shift)) | uint32{vector} << shift;
    } else {
#pragma unroll
      for (int j = 0; j < V / EACH; ++j) words[i / EACH + j] = vector.at[j];
    }
  }

  template <int V>
  WS_INLINE void shift(int i, uint32 top) {
    if constexpr (V < EACH) {
      set_bits<V>(i, bits<V>(i) >> WIDTH | top << (V - 1) * WIDTH);
    } else {
#pragma unroll
      for (int j = i / EACH; j < (i + V) / EACH; ++j)
        words[j] = words[j] >> WIDTH | (j + 1 < (i + V) / EACH ? words[j + 1] : top)
                                           << (32 - WIDTH);
    }
  }
};

// What every value but a number says of itself.
template <Kind KIND_, class T, class Rows_, class Columns_>
struct Value {
  static constexpr Kind KIND = KIND_;
  using Element = T;
  using Rows = Rows_;
  using Columns = Columns_;
  using IsValue = void;
};

template <class T, class Rows, class Columns>
struct Tile : Value<Kind::tile, T, Rows, Columns> {
  static constexpr int COUNT = Rows::COUNT * Columns::COUNT;
  // Row after row.
  Registers<T, COUNT> held;

  // An axis of one element broadcasts.
  static WS_CONSTEXPR int index(int r, int c) {
    return (Rows::SIZE == 1 ? 0 : r * Columns::COUNT) + (Columns::SIZE == 1 ? 0 : c);
  }
  WS_INLINE Wide<T> get(int r, int c) const { return held.get(index(r, c)); }

  // In map.cuh.
  template <class Other>
  WS_INLINE Tile& operator=(const Other& other);
};

// Counts up from `start`, row after row.
template <class Rows, class Columns>
struct Range : Value<Kind::range, int64, Rows, Columns> {
  int64 start;

  WS_INLINE explicit Range(int64 start) : start(start) {}

  // Of a thread's elements, in a layout whose axes are R and C.
  template <class R, class C>
  WS_INLINE int64 origin() const {
    return start + ((Rows::SIZE == 1 ? 0 : R::first() * Columns::SIZE) +
                    (Columns::SIZE == 1 ? 0 : C::first()));
  }
  template <class R, class C>
  static WS_INLINE int offset(int r, int c) {
    return (Rows::SIZE == 1 ? 0 : R::offset(r) * Columns::SIZE) +
           (Columns::SIZE == 1 ? 0 : C::offset(c));
  }
};

// `evaluate` makes a tile in the layout that it is given.
template <class T, class Rows, class Columns, class Evaluate>
struct Formula : Value<Kind::formula, T, Rows, Columns> {
  Evaluate evaluate;

  WS_INLINE explicit Formula(const Evaluate& evaluate) : evaluate(evaluate) {}
};

// The ranges of N indices that cover `start` up to `stop`.
template <int N>
struct Steps : Range<Absent, Free<N>> {
  using Step = Range<Absent, Free<N>>;
  int64 stop;

  WS_INLINE Steps(int64 start, int64 stop) : Step(start), stop(stop) {}

  struct Iterator {
    int64 start;
    WS_INLINE Step operator*() const { return Step(start); }
    WS_INLINE void operator++() { start += N; }
    WS_INLINE bool operator!=(int64 stop) const { return start < stop; }
  };
  WS_INLINE Iterator begin() const { return {this->start}; }
  WS_INLINE int64 end() const { return stop; }
};

}  // namespace types

template <class X, class = void>
struct Of : Value<Kind::number, X, Absent, Absent> {};
template <class X>
struct Of<X, typename X::IsValue>
    : Value<X::KIND, typename X::Element, typename X::Rows, typename X::Columns> {};

template <class X>
constexpr bool is_number = Of<X>::KIND == Kind::number;
template <class X>
constexpr bool is_in_registers = Of<X>::KIND == Kind::tile || Of<X>::KIND == Kind::accumulator;
template <class X>
using ElementOf = typename Of<X>::Element;
template <class X>
using RowsOf = typename Of<X>::Rows;
template <class X>
using ColumnsOf = typename Of<X>::Columns;
template <class X>
using LayoutOf = Settled<RowsOf<X>, ColumnsOf<X>>;

template <class T, class L>
using TileIn = Tile<T, typename L::Rows, typename L::Columns>;

template <class T, class Rows, class Columns, class Evaluate>
WS_INLINE auto formula(const Evaluate& evaluate) {
  return Formula<T, Rows, Columns, Evaluate>(evaluate);
}

template <int N>
using FreeOf = Either<N == 1, Unit, Free<N>>;

template <int N>
WS_INLINE auto arange(int64 start = 0) {
  return Range<Absent, FreeOf<N>>(start);
}

template <int R, int C>
WS_INLINE auto arange(int64 start = 0) {
  return Range<FreeOf<R>, FreeOf<C>>(start);
}

template <int N>
WS_INLINE Steps<N> range(int64 start, int64 stop) {
  return {start, stop};
}

template <class X>
WS_INLINE auto row_indices(const X&) {
  static_assert(!is_same<RowsOf<X>, Absent>, "row_indices takes a tile of two dimensions");
  return Range<RowsOf<X>, Unit>(0);
}

template <class X>
WS_INLINE auto column_indices(const X&) {
  return Range<Absent, ColumnsOf<X>>(0);
}

template <class T, class L>
WS_INLINE TileIn<T, L> filled(T value) {
  TileIn<T, L> tile;
#pragma unroll
  for (int i = 0; i < tile.COUNT; ++i) tile.held.set(i, value);
  return tile;
}

template <int N, class T>
WS_INLINE auto full(T value) {
  return filled<T, Usual<Absent, Free<N>>>(value);
}

template <int R, int C, class T>
WS_INLINE auto full(T value) {
  return filled<T, Usual<Free<R>, Free<C>>>(value);
}

template <int N, class T = fp32>
WS_INLINE auto zeros() {
  return full<N>(T{});
}

template <int R, int C, class T = fp32>
WS_INLINE auto zeros() {
  return full<R, C>(T{});
}

template <class X, class T>
WS_INLINE auto full_like(const X&, T value) {
  return filled<T, LayoutOf<X>>(value);
}

template <class T = fp32, class X>
WS_INLINE auto zeros_like(const X& x) {
  return full_like(x, T{});
}

// Exchanges the axes. Each thread keeps its elements.
template <class T, class Rows, class Columns>
WS_INLINE Tile<T, Columns, Rows> flip(const Tile<T, Rows, Columns>& tile) {
  Tile<T, Columns, Rows> flipped;
  if constexpr (Rows::COUNT == 1 || Columns::COUNT == 1) {
    flipped.held = tile.held;
  } else {
#pragma unroll
    for (int i = 0; i < tile.COUNT; ++i)
      flipped.held.set(i % Columns::COUNT * Rows::COUNT + i / Columns::COUNT, tile.held.raw(i));
  }
  return flipped;
}

// Two floats take one instruction to narrow.
template <class To, class T, class Rows, class Columns>
WS_INLINE Tile<To, Rows, Columns> converted(const Tile<T, Rows, Columns>& tile) {
  if constexpr (is_same<To, T>) {
    return tile;
  } else {
    Tile<To, Rows, Columns> result;
    constexpr int PAIRED = is_narrow_float<To> ? result.COUNT / 2 * 2 : 0;
    if constexpr (PAIRED > 0) {
#pragma unroll
      for (int i = 0; i < PAIRED; i += 2) {
        const auto pair = narrow_pair<To>(tile.held.get(i), tile.held.get(i + 1));
        result.held.template set_bits<2>(i, bit_cast<Bits<To, 2>>(pair));
      }
    }
#pragma unroll
    for (int i = PAIRED; i < result.COUNT; ++i) result.held.set(i, convert<To>(tile.held.get(i)));
    return result;
  }
}

}  // namespace language
