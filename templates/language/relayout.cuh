// Brings any value into a given layout.
#pragma once
#include "language/tile.cuh"

namespace language {

template <class T>
WS_INLINE T from_lane_xor(const T& value, int mask) {
  if constexpr (sizeof(T) < 4) {
    return static_cast<T>(from_lane_xor(static_cast<int>(value), mask));
  } else {
    auto words = bit_cast<Vector<uint32, sizeof(T) / 4>>(value);
#pragma unroll
    for (uint32& word : words.at) word = ws::shuffle_xor(word, mask);
    return bit_cast<T>(words);
  }
}

// The elements of an axis that one access can move.
template <class T, class Along>
constexpr int VECTOR = ws::max(ws::min(Along::RUN, 16 / sizeof(T)), 1);

// Through shared memory, in passes if the tile is large. Only the owners' elements count.
template <class Rows, class Columns, class T, class FromRows, class FromColumns>
WS_INLINE auto exchanged(const Tile<T, FromRows, FromColumns>& from) {
  static_assert(!Rows::IS_FRAGMENT && !Columns::IS_FRAGMENT,
                "in an epilogue, index a tensor by `rows` and `columns`, so that it lies as `acc`");
  if constexpr (is_same<T, bool>) {
    return converted<bool>(exchanged<Rows, Columns>(converted<uint8>(from)));
  } else if constexpr (FromRows::RUN > FromColumns::RUN) {
    return flip(exchanged<Columns, Rows>(flip(from)));
  } else {
    constexpr int ROW_BYTES = Columns::SIZE * sizeof(T);
    constexpr bool IS_SWIZZLED = ROW_BYTES >= 128 && Rows::SIZE > 1 && 16 % sizeof(T) == 0;
    constexpr int PITCH = IS_SWIZZLED ? ceil_div(ROW_BYTES, 128) * 128 : ROW_BYTES;
    constexpr int PASS = ws::min(Rows::SIZE * PITCH, 16384 / sizeof(T) * sizeof(T));
    constexpr int PASSES = ceil_div(Rows::SIZE * PITCH, PASS);
    uint8* const bytes = scratch<uint8, PASS>();
    // Rows that lie 1 or 8 apart then fall into different banks.
    const auto place = [](int row, int column) -> uint32 {
      return row * PITCH + (column * sizeof(T) ^ (IS_SWIZZLED ? (row ^ row / 8) % 8 * 16 : 0));
    };
    constexpr int WRITTEN = VECTOR<T, FromColumns>, READ = VECTOR<T, Columns>;
    Tile<T, Rows, Columns> to{};
#pragma unroll 1
    for (int start = 0; start < PASSES * PASS; start += PASS) {
#pragma unroll
      for (int i = 0; i < from.COUNT; i += WRITTEN) {
        const int r = i / FromColumns::COUNT, c = i % FromColumns::COUNT;
        const uint32 at = place(FromRows::first() + FromRows::offset(r),
                                FromColumns::first() + FromColumns::offset(c)) -
                          start;
        if (is_owner<FromRows, FromColumns>() && FromRows::holds(r) && FromColumns::holds(c) &&
            (PASSES == 1 || at < PASS))
          *reinterpret_cast<Bits<T, WRITTEN>*>(bytes + at) = from.held.template bits<WRITTEN>(i);
      }
      sync_block();
#pragma unroll
      for (int i = 0; i < to.COUNT; i += READ) {
        const int r = i / Columns::COUNT, c = i % Columns::COUNT;
        const uint32 at =
            place(Rows::first() + Rows::offset(r), Columns::first() + Columns::offset(c)) - start;
        if (Rows::holds(r) && Columns::holds(c) && (PASSES == 1 || at < PASS))
          to.held.template set_bits<READ>(i, *reinterpret_cast<const Bits<T, READ>*>(bytes + at));
      }
      sync_block();
    }
    return to;
  }
}

// An axis of one element stays as it is.
template <class X, class L>
using Fitted = Layout<Either<RowsOf<X>::SIZE == 1, RowsOf<X>, typename L::Rows>,
                      Either<ColumnsOf<X>::SIZE == 1, ColumnsOf<X>, typename L::Columns>>;

// A tile that broadcasts to the layout L without moving. Functions with rules return `auto`: they
// are then instantiated at once, so that an error leads back to the user's line.
template <class L, class X>
WS_INLINE auto fit(const X& x) {
  using Own = Fitted<X, L>;
  using Rows = typename Own::Rows;
  using Columns = typename Own::Columns;
  static_assert(Rows::SIZE == RowsOf<X>::SIZE && Columns::SIZE == ColumnsOf<X>::SIZE,
                "these tiles differ in shape, along an axis where neither has one element");
  constexpr Kind KIND = Of<X>::KIND;
  if constexpr (KIND == Kind::number) {
    return filled<X, Own>(x);
  } else if constexpr (KIND == Kind::formula) {
    return x.evaluate(Own{});
  } else if constexpr (KIND == Kind::accumulator) {
    return fit<L>(x.tile());
  } else if constexpr (KIND == Kind::range) {
    TileIn<int64, Own> tile;
    const int64 origin = x.template origin<Rows, Columns>();
#pragma unroll
    for (int i = 0; i < tile.COUNT; ++i)
      tile.held.set(
          i, origin + x.template offset<Rows, Columns>(i / Columns::COUNT, i % Columns::COUNT));
    return tile;
  } else if constexpr (is_same<Rows, RowsOf<X>> && is_same<Columns, ColumnsOf<X>>) {
    return x;
  } else {
    return exchanged<Rows, Columns>(x);
  }
}

template <class X>
WS_INLINE auto to_tile(const X& x) {
  return fit<LayoutOf<X>>(x);
}

// The same as `fit`, with what broadcasts written out.
template <class L, class X>
WS_INLINE auto broadcast(const X& x) {
  const auto fitted = fit<L>(x);
  TileIn<ElementOf<X>, L> tile;
  if constexpr (fitted.COUNT == tile.COUNT) {
    tile.held = fitted.held;
  } else {
#pragma unroll
    for (int i = 0; i < tile.COUNT; ++i)
      tile.held.set(i, fitted.held.raw(fitted.index(i / L::Columns::COUNT, i % L::Columns::COUNT)));
  }
  return tile;
}

template <class Along>
using Present = Either<is_same<Along, Absent>, Unit, Along>;

// A vector becomes a column.
template <class X>
WS_INLINE auto trans(const X& x) {
  static_assert(!is_number<X>, "trans takes a tile");
  using Rows = ColumnsOf<X>;
  using Columns = Present<RowsOf<X>>;
  const auto evaluate = [x](auto layout) {
    using L = decltype(layout);
    return broadcast<L>(flip(fit<Layout<typename L::Columns, typename L::Rows>>(x)));
  };
  if constexpr (Of<X>::KIND == Kind::range && (Rows::SIZE == 1 || Columns::SIZE == 1))
    return Range<Rows, Columns>(x.start);
  else if constexpr (is_in_registers<X>)
    return evaluate(Layout<Rows, Columns>{});
  else
    return formula<ElementOf<X>, Rows, Columns>(evaluate);
}

}  // namespace language
