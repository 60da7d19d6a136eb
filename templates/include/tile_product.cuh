// A tile of a matrix product, on the tensor cores of every target. docs/format-1.md describes it.
#pragma once
#include "include/tile.cuh"
// clang-format off
#include "include/{{vendor}}_matrix.cuh"
// clang-format on

namespace tile {

// Halves a warp's longer side for as long as there are warps to take the halves.
WS_CONSTEXPR int warp_side(int rows, int columns, bool wants_rows) {
  for (int warps = 2; warps <= WARPS && (rows % 32 == 0 || columns % 32 == 0); warps *= 2)
    (rows % 32 == 0 && (rows >= columns || columns % 32 != 0) ? rows : columns) /= 2;
  return wants_rows ? rows : columns;
}

// The layout of a product's sums: each warp has a rectangle of 16x16 atoms.
template <int M, int N>
struct Atoms {
  static_assert(M > 0 && N > 0 && M % 16 == 0 && N % 16 == 0, "M and N are multiples of 16");
  static constexpr int DOWN = warp_side(M, N, true) / 16, ACROSS = warp_side(M, N, false) / 16;
  static constexpr int WARPS_ACROSS = N / 16 / ACROSS, BUSY_WARPS = M / 16 / DOWN * WARPS_ACROSS;
  static constexpr int EACH = 4 * atom::ROWS;
  static constexpr int RUN = 2;
  static constexpr int COUNT = DOWN * ACROSS * EACH;

  static WS_INLINE int warp() { return thread_index() / WARP_SIZE; }
  static WS_INLINE int warp_row() { return warp() / WARPS_ACROSS * DOWN * 16; }
  static WS_INLINE int warp_column() { return warp() % WARPS_ACROSS * ACROSS * 16; }

  static WS_INLINE int first_row() { return warp_row() + atom::row(0); }
  static WS_INLINE int first_column() { return warp_column() + atom::column(0); }
  static WS_INLINE int row_offset(int i) {
    return i / EACH / ACROSS * 16 + atom::row_offset(i % EACH / 4);
  }
  static WS_INLINE int column_offset(int i) {
    return i / EACH % ACROSS * 16 + atom::column_offset(i % 4);
  }
  static WS_INLINE bool holds(int) { return BUSY_WARPS == WARPS || warp() < BUSY_WARPS; }
};

// ROWS by K terms of an operand, on their way through registers to shared memory.
template <class T, int ROWS, int K>
struct Staged {
  static constexpr int TERMS = 16 / sizeof(T), VECTORS = K / TERMS;
  static constexpr int ROUNDS = ceil_div(ROWS * VECTORS, THREADS);
  // An odd number of vectors, so that eight rows cover all the banks.
  static constexpr int PITCH = 16 * (VECTORS | 1);
  using Shared = Vector<uint32, 4>[ROWS][PITCH / 16];

  Vector<uint32, 4> vectors[ROUNDS];

  template <class Element, TensorLayout LAYOUT>
  WS_INLINE void load(const Window<Element, LAYOUT>& window) {
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      const int index = round * THREADS + thread_index();
      const int row = index / VECTORS, first = index % VECTORS * TERMS;
      Vector<T, TERMS> terms = {};
      if (LAYOUT == TensorLayout::aligned && window.covers(row, first + TERMS - 1)) {
        if (row < ROWS) terms = ::load<TERMS, T>(window.at(row, first));
      } else {
#pragma unroll
        for (int i = 0; i < TERMS; ++i)
          if (row < ROWS && window.covers(row, first + i)) terms.at[i] = *window.at(row, first + i);
      }
      vectors[round] = bit_cast<Vector<uint32, 4>>(terms);
    }
  }

  WS_INLINE void store(Shared& shared) const {
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      const int index = round * THREADS + thread_index();
      if (index < ROWS * VECTORS) shared[index / VECTORS][index % VECTORS] = vectors[round];
    }
  }

  template <bool IS_B, int COUNT>
  static WS_INLINE void read(atom::Operand<T> (&atoms)[COUNT], const Shared& shared, int first_row,
                             int slice) {
    atom::load<IS_B, 16 * PITCH>(atoms, [&](int row, int vector) {
      return reinterpret_cast<const uint8*>(
          &shared[first_row + row][slice * atom::MMA_K_BYTES<T> / 16 + vector]);
    });
  }
};

// M rows of `a` from `a_row` on, times the transpose of N rows of `b` from `b_row` on. It takes K
// columns at a time, and loads the next while it multiplies. The whole block calls it.
template <int M, int N, int K, class A, TensorLayout A_LAYOUT, class B, TensorLayout B_LAYOUT>
WS_INLINE Tile<float, Atoms<M, N>> product(const Tensor<A, A_LAYOUT>& a, int64 a_row,
                                           const Tensor<B, B_LAYOUT>& b, int64 b_row) {
  using T = Plain<A>;
  using Layout = Atoms<M, N>;
  using Left = Staged<T, M, K>;
  using Right = Staged<T, N, K>;
  static_assert(is_same<T, Plain<B>>, "a and b have the same type");
  static_assert(is_same<T, bf16> || is_same<T, fp16>, "a product takes bf16 or fp16");
  static_assert(K > 0 && K % 32 == 0, "K is a multiple of 32");
  static_assert((M + N) * Left::PITCH <= 48 << 10, "this tile needs over 48 KiB of shared memory");
  __shared__ typename Left::Shared a_shared;
  __shared__ typename Right::Shared b_shared;

  Left left;
  Right right;
  const auto fetch = [&](int64 column) {
    left.load(Window<A, A_LAYOUT>(a, a_row, column, 0, 0));
    right.load(Window<B, B_LAYOUT>(b, b_row, column, 0, 0));
  };
  atom::Accumulators acc[Layout::DOWN * Layout::ACROSS] = {};
  fetch(0);
  for (int64 column = 0; column < a.columns() && column < b.columns(); column += K) {
    left.store(a_shared);
    right.store(b_shared);
    sync_block();
    fetch(column + K);
#pragma unroll
    for (int slice = 0; slice < K * 2 / atom::MMA_K_BYTES<T>; ++slice) {
      if (!Layout::holds(0)) continue;
      atom::Operand<T> x[Layout::DOWN], y[Layout::ACROSS];
      Left::template read<false>(x, a_shared, Layout::warp_row(), slice);
      Right::template read<true>(y, b_shared, Layout::warp_column(), slice);
#pragma unroll
      for (int n = 0; n < Layout::DOWN * Layout::ACROSS; ++n)
        atom::multiply(acc[n], x[n / Layout::ACROSS], y[n % Layout::ACROSS]);
    }
    sync_block();
  }

  Tile<float, Layout> result;
#pragma unroll
  for (int i = 0; i < Layout::COUNT; ++i)
    result.at[i] = acc[i / Layout::EACH][atom::index_of(i % Layout::EACH / 4, i % 4)];
  return result;
}

}  // namespace tile
