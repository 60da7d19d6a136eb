// Tiles in shared memory, as the tensor cores read them: in panels of 128 bytes a row, swizzled.
#pragma once
#include "language/map.cuh"

namespace language {

constexpr int PANEL_BYTES = 128;

// FP8 that this target cannot multiply is widened, which is exact.
template <class T>
using Multiplied = Either<is_narrow_float<T> && sizeof(T) == 1 && !is_same<T, NativeFp8>, fp16, T>;

namespace types {

// R and C are those of the memory. With IS_TRANSPOSED it is seen as C by R.
template <class T, int R, int C, bool IS_TRANSPOSED_ = false>
struct Shared
    : Value<Kind::formula, T, Free<IS_TRANSPOSED_ ? C : R>, Free<IS_TRANSPOSED_ ? R : C>> {
  static constexpr bool IS_TRANSPOSED = IS_TRANSPOSED_;
  static constexpr int PANEL_PITCH = ceil_div(R, 8) * 8 * PANEL_BYTES;
  static constexpr int PANELS = ceil_div(C * sizeof(T), PANEL_BYTES), BYTES = PANELS * PANEL_PITCH;
  // Aligned to 1024 bytes, the swizzle's period.
  uint8* bytes;
  // Set by a product that goes on reading it after `dot` has returned.
  bool* is_being_read;

  WS_INLINE explicit Shared(uint8* bytes, bool* is_being_read = nullptr)
      : bytes(bytes), is_being_read(is_being_read) {}

  // Before the swizzle, by the rows and columns as they are seen.
  static WS_INLINE uint32 offset(uint32 row, uint32 column) {
    const uint32 byte = (IS_TRANSPOSED ? row : column) * sizeof(T);
    return byte / PANEL_BYTES * PANEL_PITCH + (IS_TRANSPOSED ? column : row) * PANEL_BYTES +
           byte % PANEL_BYTES;
  }

  template <int V>
  WS_INLINE Bits<T, V>& at(uint32 row, uint32 column) const {
    const uint32 swizzle = (IS_TRANSPOSED ? column : row) % 8 * 16;
    return *reinterpret_cast<Bits<T, V>*>(bytes + (offset(row, column) ^ swizzle));
  }

  // It can be read into any layout, so it serves as a tile too.
  template <class Rows, class Columns>
  WS_INLINE Tile<T, Rows, Columns> evaluate(Layout<Rows, Columns>) const {
    constexpr int V = IS_TRANSPOSED ? 1 : VECTOR<T, Columns>;
    Tile<T, Rows, Columns> tile{};
#pragma unroll
    for (int i = 0; i < tile.COUNT; i += V) {
      const int r = i / Columns::COUNT, c = i % Columns::COUNT;
      if (Rows::holds(r) && Columns::holds(c))
        tile.held.template set_bits<V>(
            i, at<V>(Rows::first() + Rows::offset(r), Columns::first() + Columns::offset(c)));
    }
    return tile;
  }

  template <class Rows, class Columns>
  WS_INLINE void write(const Tile<T, Rows, Columns>& tile) const {
    constexpr int V = IS_TRANSPOSED ? 1 : VECTOR<T, Columns>;
#pragma unroll
    for (int i = 0; i < tile.COUNT; i += V) {
      const int r = i / Columns::COUNT, c = i % Columns::COUNT;
      if (is_owner<Rows, Columns>() && Rows::holds(r) && Columns::holds(c))
        at<V>(Rows::first() + Rows::offset(r), Columns::first() + Columns::offset(c)) =
            tile.held.template bits<V>(i);
    }
  }
};

}  // namespace types

template <class X>
constexpr bool is_shared = false;
template <class T, int R, int C, bool IS_TRANSPOSED>
constexpr bool is_shared<Shared<T, R, C, IS_TRANSPOSED>> = true;

template <class T, int R, int C, bool IS_TRANSPOSED>
WS_INLINE auto trans(const Shared<T, R, C, IS_TRANSPOSED>& shared) {
  return Shared<T, R, C, !IS_TRANSPOSED>(shared.bytes, shared.is_being_read);
}

}  // namespace language
