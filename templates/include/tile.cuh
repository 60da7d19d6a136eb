// The tiles of format 1: arrays that the threads of a block hold between them. docs/format-1.md
// describes them.
#pragma once
#include "include/fp8.cuh"
#include "include/tensor.cuh"

#define WS_KERNEL extern "C" __global__ void __launch_bounds__(tile::THREADS)

namespace tile {

// clang-format off
constexpr int THREADS = {{threads}};
constexpr int ALIGNED_BYTES = {{aligned_bytes}};
// clang-format on
// Without wide accesses, it is neighbouring threads that should have neighbouring columns.
constexpr int LONGEST_RUN = ALIGNED_BYTES == 0 ? 1 : ALIGNED_BYTES <= 2 ? 8 : 4;
constexpr int WARPS = THREADS / WARP_SIZE;

// ---- Elements

template <class T>
struct WithoutConst {
  using Type = T;
};
template <class T>
struct WithoutConst<const T> {
  using Type = T;
};
template <class T>
using Plain = typename WithoutConst<T>::Type;

template <class T>
constexpr bool is_narrow = is_same<T, bf16> || is_same<T, fp16> || is_fp8<T> || is_same<T, e4m3b15>;

// The type that an element is computed in.
template <class T>
using Wide = Either<is_narrow<Plain<T>>, float, Either<is_same<Plain<T>, uint8>, int, Plain<T>>>;

template <class To, class From>
WS_INLINE To convert(From value) {
  if constexpr (is_same<To, From>)
    return value;
  else if constexpr (is_narrow<From>)
    return convert<To>(widen(value));
  else if constexpr (is_narrow<To>)
    return narrow_to_any<To>(static_cast<float>(value), 0.0f).at[0];
  else
    return static_cast<To>(value);
}

// ---- Tiles

// A layout gives a thread COUNT places, in runs of RUN neighbouring columns, at constant offsets
// from its first. It depends on no one tensor, so any two tiles of one size can be combined.
template <int N>
struct Line {
  static_assert(N > 0, "a tile has at least one element");
  // A run of 8 is not worth idle threads.
  static constexpr int RUN = power_of_two_factor(N, ws::min(LONGEST_RUN, N < 8 * THREADS ? 4 : 8));
  static constexpr int COUNT = ceil_div(N, THREADS* RUN) * RUN;

  static WS_INLINE int first_row() { return 0; }
  static WS_INLINE int first_column() { return thread_index() * RUN; }
  static WS_INLINE int row_offset(int) { return 0; }
  static WS_INLINE int column_offset(int i) { return i / RUN * THREADS * RUN + i % RUN; }
  static WS_INLINE bool holds(int i) {
    return (i / RUN + 1) * THREADS * RUN <= N || first_column() + column_offset(i) < N;
  }
};

template <class T, class Layout>
struct Tile {
  T at[Layout::COUNT];
};

template <class Layout, class T>
WS_INLINE T element(const Tile<T, Layout>& tile, int i) {
  return tile.at[i];
}
template <class Layout, class T>
WS_INLINE Wide<T> element(T number, int) {
  static_assert(sizeof(T) <= 8 && !__is_class(Wide<T>), "the tiles differ in their size or kind");
  return convert<Wide<T>>(number);
}

// `f` of the elements at each place. The `rest` are tiles of the same kind, or numbers.
template <class F, class T, class Layout, class... Rest>
WS_INLINE auto map(F f, const Tile<T, Layout>& first, const Rest&... rest) {
  Tile<decltype(f(first.at[0], element<Layout>(rest, 0)...)), Layout> result = {};
#pragma unroll
  for (int i = 0; i < Layout::COUNT; ++i)
    if (Layout::holds(i)) result.at[i] = f(first.at[i], element<Layout>(rest, i)...);
  return result;
}

// clang-format off
{{#each ["+", "-", "*", "/"]}}
template <class T, class Layout, class Other>
WS_INLINE auto operator{{this}}(const Tile<T, Layout>& a, const Other& b) {
  return map([](auto x, auto y) { return x {{this}} y; }, a, b);
}
template <class Number, class T, class Layout, class = decltype(+Wide<Number>())>
WS_INLINE auto operator{{this}}(Number a, const Tile<T, Layout>& b) {
  return map([](auto y, auto x) { return x {{this}} y; }, b, a);
}
{{/each}}
// clang-format on

template <int N, class T>
WS_INLINE Tile<T, Line<N>> filled(T value) {
  return map([=](int) { return value; }, Tile<int, Line<N>>{});
}

// Each place's row and column within the tile.
template <class T, class Layout>
WS_INLINE Tile<int, Layout> rows(const Tile<T, Layout>&) {
  Tile<int, Layout> indices;
#pragma unroll
  for (int i = 0; i < Layout::COUNT; ++i)
    indices.at[i] = Layout::first_row() + Layout::row_offset(i);
  return indices;
}

template <class T, class Layout>
WS_INLINE Tile<int, Layout> columns(const Tile<T, Layout>&) {
  Tile<int, Layout> indices;
#pragma unroll
  for (int i = 0; i < Layout::COUNT; ++i)
    indices.at[i] = Layout::first_column() + Layout::column_offset(i);
  return indices;
}

// ---- Loads and stores. What lies outside the tensor is masked.

// A thread's part of a tile, in a tensor. The address and the mask are worked out once, so that an
// access adds a constant and compares 32 bits.
template <class T, TensorLayout ROWS>
class Window {
 public:
  // The tile's corner, and this thread's first place within the tile.
  WS_INLINE Window(const Tensor<T, ROWS>& x, int64 row, int64 column, int down, int across)
      : row_step(x.elements.stride[1]),
        step(ROWS == TensorLayout::strided ? x.elements.stride[2] : 1),
        first(x.elements.data + opaque_wide((row + down) * row_step + (column + across) * step)),
        rows(row, x.batches() > 0 ? x.rows() : 0, down),
        columns(column, x.columns(), across) {}

  WS_INLINE bool covers(int row, int column) const { return rows.has(row) & columns.has(column); }
  WS_INLINE T* at(int row, int column) const { return first + row * row_step + column * step; }

 private:
  struct Range {
    static constexpr int FAR = 1 << 30;
    static WS_INLINE int near(int64 x) { return x < 0 ? 0 : x > FAR ? FAR : static_cast<int>(x); }
    WS_INLINE Range(int64 corner, int64 extent, int own)
        : start(near(-corner) - own), end(near(extent - corner) - own) {}
    WS_INLINE bool has(int offset) const { return (offset >= start) & (offset < end); }
    const int start, end;
  };

  const int64 row_step, step;
  T* const first;
  const Range rows, columns;
};

// Elements that one access can move, if they are all inside the tensor or all outside.
template <class T, TensorLayout ROWS, int RUN>
constexpr int VECTOR =
    ROWS == TensorLayout::aligned && RUN * sizeof(T) >= 4 ? ws::min(RUN, 16 / sizeof(T)) : 1;

// A vector as it lies in registers.
template <class T, int VECTOR>
using Words = Vector<uint32, ceil_div(VECTOR * sizeof(T), 4)>;

template <int VECTOR, class T>
WS_INLINE Words<T, VECTOR> read(const T* from) {
  if constexpr (VECTOR * sizeof(T) < 4)
    return {*reinterpret_cast<const Either<sizeof(T) == 1, uint8, uint16>*>(from)};
  else
    return *reinterpret_cast<const Words<T, VECTOR>*>(from);
}

template <class T, int COUNT>
WS_INLINE Wide<T> unpack(const Vector<uint32, COUNT>& words, int index) {
  // The compiler would take two instructions for an upper half.
  if constexpr (is_same<T, bf16>)
    return bit_cast<float>(index % 2 ? words.at[index / 2] & ~0xffffu : words.at[index / 2] << 16);
  else
    return convert<Wide<T>>(bit_cast<Vector<T, 4 * COUNT / sizeof(T)>>(words).at[index]);
}

// Makes `words` unpack to `other`, if that is plain to see. A masked load then needs no choice
// after it, which would hold up the next loads until it has arrived.
template <class T, int COUNT>
WS_INLINE bool preset(Vector<uint32, COUNT>& words, Wide<T> other) {
  const auto bits = bit_cast<Vector<uint32, sizeof(other) / 4>>(other);
#pragma unroll
  for (int i = 0; i < COUNT; ++i)
    words.at[i] = sizeof(T) >= 4     ? bits.at[i % (sizeof(other) / 4)]
                  : is_same<T, bf16> ? (bits.at[0] >> 16) * 0x10001
                                     : 0;
  return sizeof(T) >= 4 || (is_same<T, bf16> ? bits.at[0] << 16 : bits.at[0]) == 0;
}

template <int VECTOR, class Layout, class T, TensorLayout ROWS>
WS_INLINE Tile<Wide<T>, Layout> load_vectors(const Window<T, ROWS>& window, Wide<T> other) {
  Tile<Wide<T>, Layout> tile;
  Words<T, VECTOR> outside;
  const bool is_preset = preset<Plain<T>>(outside, other);
#pragma unroll
  for (int i = 0; i < Layout::COUNT; i += VECTOR) {
    const int row = Layout::row_offset(i), column = Layout::column_offset(i);
    const bool is_inside = Layout::holds(i) & window.covers(row, column);
    Words<T, VECTOR> words = outside;
    if (is_inside) words = read<VECTOR>(window.at(row, column));
    // Only the load stays conditional, so that all of them are under way together.
#pragma unroll
    for (uint32& word : words.at) word = opaque(word);
#pragma unroll
    for (int j = 0; j < VECTOR; ++j) {
      const Wide<T> value = unpack<Plain<T>>(words, j);
      tile.at[i + j] = (is_preset | is_inside) ? value : other;
    }
  }
  return tile;
}

template <int VECTOR, class Layout, class T, TensorLayout ROWS, class From>
WS_INLINE void store_vectors(const Window<T, ROWS>& window, const Tile<From, Layout>& tile) {
  static_assert(is_same<T, Plain<T>>, "this tensor is declared const");
#pragma unroll
  for (int i = 0; i < Layout::COUNT; i += VECTOR) {
    Vector<T, VECTOR> vector;
#pragma unroll
    for (int j = 0; j < VECTOR; ++j) vector.at[j] = convert<T>(tile.at[i + j]);
    const int row = Layout::row_offset(i), column = Layout::column_offset(i);
    if (!(Layout::holds(i) & window.covers(row, column))) continue;
    if constexpr (VECTOR == 1)
      *window.at(row, column) = vector.at[0];
    else
      ::store(window.at(row, column), vector);
  }
}

// A tile of the same kind as the first argument, with its corner at `row` and `column`.
template <class Like, class Layout, class T, TensorLayout ROWS>
WS_INLINE Tile<Wide<T>, Layout> load_like(const Tile<Like, Layout>&, const Tensor<T, ROWS>& x,
                                          int64 row, int64 column, Wide<T> other = 0) {
  constexpr int WIDE = VECTOR<T, ROWS, Layout::RUN>;
  const Window<T, ROWS> window(x, row, column, Layout::first_row(), Layout::first_column());
  return (column | x.columns()) % WIDE == 0 ? load_vectors<WIDE, Layout>(window, other)
                                            : load_vectors<1, Layout>(window, other);
}

template <int N, class T, TensorLayout ROWS>
WS_INLINE Tile<Wide<T>, Line<N>> load(const Tensor<T, ROWS>& x, int64 column, Wide<T> other = 0) {
  return load_like(Tile<int, Line<N>>{}, x, 0, column, other);
}

template <class T, TensorLayout ROWS, class From, class Layout>
WS_INLINE void store(const Tensor<T, ROWS>& x, int64 row, int64 column,
                     const Tile<From, Layout>& tile) {
  constexpr int WIDE = VECTOR<T, ROWS, Layout::RUN>;
  const Window<T, ROWS> window(x, row, column, Layout::first_row(), Layout::first_column());
  if ((column | x.columns()) % WIDE == 0)
    store_vectors<WIDE>(window, tile);
  else
    store_vectors<1>(window, tile);
}

template <class T, TensorLayout ROWS, class From, class Layout>
WS_INLINE void store(const Tensor<T, ROWS>& x, int64 column, const Tile<From, Layout>& tile) {
  store(x, 0, column, tile);
}

// ---- Reductions. The whole block calls them, and every thread gets the same bits.

template <class T>
WS_INLINE T exchange(T value, int mask) {
  static_assert(sizeof(T) % 4 == 0, "a reduction takes elements of 32 or 64 bits");
  auto words = bit_cast<Vector<uint32, sizeof(T) / 4>>(value);
#pragma unroll
  for (uint32& word : words.at) word = ws::shuffle_xor(word, mask);
  return bit_cast<T>(words);
}

template <int LANES, class Join, class T>
WS_INLINE T reduce_lanes(Join join, T value) {
#pragma unroll
  for (int mask = 1; mask < LANES; mask *= 2) value = join(value, exchange(value, mask));
  return value;
}

// `join` is commutative, and leaves a value as it is when the other is `neutral`.
template <class Join, class T, class Layout>
WS_INLINE T reduce(Join join, const Tile<T, Layout>& tile, Plain<T> neutral) {
  T value = Layout::holds(0) ? tile.at[0] : neutral;
#pragma unroll
  for (int i = 1; i < Layout::COUNT; ++i)
    value = join(value, Layout::holds(i) ? tile.at[i] : neutral);
  value = reduce_lanes<WARP_SIZE>(join, value);
  if constexpr (WARPS > 1) {
    __shared__ T of_warps[WARPS];
    if (lane_index() == 0) of_warps[thread_index() / WARP_SIZE] = value;
    sync_block();
    if constexpr (WARPS > 8 && WARP_SIZE % WARPS == 0) {
      value = reduce_lanes<WARPS>(join, of_warps[lane_index() % WARPS]);
    } else {
      value = of_warps[0];
#pragma unroll
      for (int warp = 1; warp < WARPS; ++warp) value = join(value, of_warps[warp]);
    }
    // The next call uses the same memory.
    sync_block();
  }
  return value;
}

WS_INLINE float infinity() { return bit_cast<float>(0x7f800000u); }

template <class T>
WS_INLINE T largest_of_type() {
  static_assert(T(-1) < 0, "max and min take floats and signed integers");
  if constexpr (T(1) / 2 > 0)
    return infinity();
  else
    return static_cast<T>(~0ull >> (65 - 8 * sizeof(T)));
}

template <class T, class Layout>
WS_INLINE T sum(const Tile<T, Layout>& tile) {
  return reduce([](T a, T b) { return a + b; }, tile, 0);
}

// Both pass over NaN.
template <class T, class Layout>
WS_INLINE T max(const Tile<T, Layout>& tile) {
  const auto larger = [](T a, T b) {
    if constexpr (is_same<T, float>)
      return max_of(a, b);
    else
      return a > b ? a : b;
  };
  return reduce(larger, tile, -largest_of_type<T>() - 1);
}

template <class T, class Layout>
WS_INLINE T min(const Tile<T, Layout>& tile) {
  const auto smaller = [](T a, T b) {
    if constexpr (is_same<T, float>)
      return -max_of(-a, -b);
    else
      return a < b ? a : b;
  };
  return reduce(smaller, tile, largest_of_type<T>());
}

}  // namespace tile
