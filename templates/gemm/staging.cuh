// Results on their way out, in shared memory, from where whole rows can be written at once.
#pragma once
#include "gemm/tile.cuh"

// A row of panels, each as wide as a swizzle pattern and as the box of a tensor copy.
template <int ROWS, int COLUMNS>
struct Staging {
  static constexpr int PANEL_BYTES = power_of_two_factor(COLUMNS * sizeof(Out), 128);
  static constexpr int PANEL_COLUMNS = PANEL_BYTES / sizeof(Out);
  static_assert(PANEL_BYTES >= 32, "a staged row is a multiple of 32 bytes");

  uint8* bytes;

  // The swizzle exchanges a row's 16-byte vectors by bits 7 to 9 of their address.
  template <class T = Out>
  WS_INLINE T& at(uint32 row, uint32 column) const {
    const uint32 twist = row * PANEL_BYTES / 128 % (PANEL_BYTES / 16) * 16;
    const uint32 offset = (column / PANEL_COLUMNS * ROWS + row) * PANEL_BYTES +
                          (column % PANEL_COLUMNS * static_cast<uint32>(sizeof(Out)) ^ twist);
    return *reinterpret_cast<T*>(bytes + offset);
  }

  // THREADS threads write its rows from `from` up to `rows`. Its corner is at `first_row` and
  // `first_column`.
  template <int THREADS>
  WS_INLINE void copy_out(const View<Out>& out, bool is_aligned, int batch, int first_row,
                          int first_column, int from, int rows,
                          uint32 thread = thread_index()) const {
    Out* const origin = out.row(batch, first_row) + first_column;
    if (is_aligned)
      copy_vectors<THREADS, Vector<uint32, 4>>(origin, out.stride[1], from, rows, N - first_column,
                                               thread);
    else
      copy_vectors<THREADS, Out>(origin, out.stride[1], from, rows, N - first_column, thread);
  }

  // The same, with each row going where the hooks say. Those rows are aligned.
  template <int THREADS, class Hooks>
  WS_INLINE void scatter(const Hooks& hooks, int first_row, int first_column, int rows) const {
    using Vec = Vector<uint32, 4>;
    constexpr uint32 WIDTH = sizeof(Vec) / sizeof(Out), PER_ROW = COLUMNS / WIDTH;
    constexpr uint32 WARPS = THREADS / WARP_SIZE, AT_ONCE = 4;
    static_assert(ROWS <= THREADS, "each row needs a thread to look up its address");
    // Rows are dealt to the warps in turn, and a warp's lanes look up one each.
    const int warp = thread_index() % THREADS / WARP_SIZE, own_row = lane_index() * WARPS + warp;
    const auto own_origin = bit_cast<Vector<uint32, 2>>(
        own_row < rows ? hooks.address_of(first_row + own_row) : nullptr);
#pragma unroll 1
    for (uint32 first = 0; first / PER_ROW * WARPS + warp < rows; first += AT_ONCE * WARP_SIZE) {
#pragma unroll
      for (uint32 i = 0; i < AT_ONCE; ++i) {
        const uint32 index = first + i * WARP_SIZE + lane_index(), lane = index / PER_ROW;
        const int row = lane * WARPS + warp, column = index % PER_ROW * WIDTH;
        Out* const origin = bit_cast<Out*>(Vector<uint32, 2>{ws::shuffle(own_origin.at[0], lane),
                                                             ws::shuffle(own_origin.at[1], lane)});
        if (origin && row < rows && first_column + column < N)
          *reinterpret_cast<Vec*>(origin + first_column + column) = at<Vec>(row, column);
      }
    }
  }

 private:
  template <int THREADS, class Vec>
  WS_INLINE void copy_vectors(Out* origin, int64 pitch, int from, int rows, int columns,
                              uint32 thread) const {
    constexpr int WIDTH = sizeof(Vec) / sizeof(Out);
    constexpr uint32 PER_ROW = COLUMNS / WIDTH;
#pragma unroll 1
    for (uint32 i = from * PER_ROW + thread % THREADS; i < rows * PER_ROW; i += THREADS) {
      const int row = i / PER_ROW, column = i % PER_ROW * WIDTH;
      if (column < columns)
        *reinterpret_cast<Vec*>(origin + row * pitch + column) = at<Vec>(row, column);
    }
  }
};

// Columns c and c + 1 of a fragment's row r, narrowed.
template <class Fragment>
WS_INLINE Vector<Out, 2> pair_at(Fragment& acc, int r, int c) {
  return narrow<Out>(acc.at(0, r, c), acc.at(0, r, c + 1));
}
