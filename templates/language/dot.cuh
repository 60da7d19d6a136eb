// Matrix products: by WGMMA on Hopper where the shapes allow it, and else by mma.sync or MFMA.
#pragma once
#include "language/accumulator.cuh"

namespace language {

// How a left operand lies in registers. A lane has four bytes of K at a time, or four elements.
template <class T, int M, int N, int K>
using LeftLayout =
    Layout<typename Bands<M, N>::Rows,
           AxisOf<K, WARP_SIZE == 32 ? 4 / sizeof(T) : 4, 4, atom::FIRST_ROW_LANE, 1, 1, 1>>;

// The words of one instruction's operand, for 16 rows and the k-th slice of K. On AMD the terms
// come in the order of the sums' columns, which is as good as any since both operands have it.
template <class T, bool IS_RIGHT>
struct Words {
  static constexpr int COUNT = sizeof(atom::Operand<T>) / 4, EACH = 4 / sizeof(T);
  static constexpr int SLICE = atom::MMA_K_BYTES<T> / sizeof(T);

  // Which of the lane's rows a word belongs to, and which of its words along that row it is.
  static WS_CONSTEXPR int row_of(int i) { return atom::ROWS == 1 ? 0 : IS_RIGHT ? i / 2 : i % 2; }
  static WS_CONSTEXPR int word_of(int i) { return atom::ROWS == 1 ? i : IS_RIGHT ? i % 2 : i / 2; }

  // What lies past K is zero.
  template <class Rows, class Terms>
  static WS_INLINE Vector<uint32, COUNT> of(const Tile<T, Rows, Terms>& tile, int band, int k) {
    Vector<uint32, COUNT> words;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const int c = k * SLICE / 4 + word_of(i) * EACH;
      words.at[i] = c < Terms::COUNT
                        ? tile.held.words[tile.index(band * atom::ROWS + row_of(i), c) / EACH]
                        : 0;
    }
    return words;
  }

  // Of an operand that is seen as rows by K.
  template <int R, int C, bool IS_TRANSPOSED>
  static WS_INLINE Vector<uint32, COUNT> of(const Shared<T, R, C, IS_TRANSPOSED>& shared, int row,
                                            int k) {
    using Terms = typename LeftLayout<T, 16, 16, IS_TRANSPOSED ? R : C>::Columns;
    Vector<uint32, COUNT> words;
#ifndef __HIP__
    if constexpr (!IS_TRANSPOSED || sizeof(T) == 2) {
      // Eight lanes give the rows of each word's matrix, as they lie in memory.
      const int i = lane_index() / 8, line = lane_index() % 8;
      const void* const own =
          &shared.template at<1>(row + 8 * row_of(i) + (IS_TRANSPOSED ? 0 : line),
                                 k * SLICE + word_of(i) * SLICE / 2 + (IS_TRANSPOSED ? line : 0));
      return vendor::load_matrices<IS_TRANSPOSED>(own);
    }
#endif
    Registers<T, COUNT * EACH> terms;
    constexpr int V = IS_TRANSPOSED ? 1 : EACH;
#pragma unroll
    for (int j = 0; j < COUNT * EACH; j += V) {
      const int c = k * SLICE / 4 + word_of(j / EACH) * EACH + j % EACH;
      if (c < Terms::COUNT)
        terms.template set_bits<V>(j, shared.template at<V>(row + atom::row(row_of(j / EACH)),
                                                            Terms::first() + Terms::offset(c)));
    }
    return bit_cast<Vector<uint32, COUNT>>(terms);
  }
};

namespace types {

// `a` is M by K, in registers or in shared memory. `b` is in shared memory, and seen as N by K.
struct Products {
  template <int K, int M, int N, class A, class B>
  static WS_INLINE void by_warps(Accumulator<M, N>& acc, const A& a, const B& b) {
    using T = ElementOf<B>;
    using Own = Bands<M, N>;
    acc.await();
#pragma unroll
    for (int k = 0; k < ceil_div(K, Words<T, false>::SLICE); ++k) {
      atom::Operand<T> left[Own::BANDS];
#pragma unroll
      for (int band = 0; band < Own::BANDS; ++band)
        left[band] = bit_cast<atom::Operand<T>>(
            Words<T, false>::of(a, is_shared<A> ? Own::first_row(band) : band, k));
#pragma unroll
      for (int column = 0; column < Own::WIDTH; column += 16) {
        const auto right =
            bit_cast<atom::Operand<T>>(Words<T, true>::of(b, Own::first_column() + column, k));
#pragma unroll
        for (int band = 0; band < Own::BANDS; ++band)
          atom::multiply(
              reinterpret_cast<atom::Accumulators&>(acc.sums[band][column / 4 * atom::ROWS]),
              left[band], right);
      }
    }
  }

#ifdef WS_HAS_WARPGROUPS
  // Every lane gets the same value from the shuffle, which tells the assembler so.
  template <class X>
  static WS_INLINE auto descriptors(const X& shared, int first_row) {
    const uint32 first =
        (shared_address(shared.bytes) % 0x40000 + ws::shuffle(X::offset(first_row, 0), 0)) / 16;
    return [=](int row, int k) {
      return warpgroup::descriptor(first + X::offset(row, k) / 16, X::PANEL_PITCH);
    };
  }

  template <int K, int M, int N, class A, class B>
  static WS_INLINE void by_warpgroups(Accumulator<M, N>& acc, const A& a, const B& b, bool adds) {
    using T = ElementOf<B>;
    using Own = Bands<M, N>;
    constexpr int SLICE = warpgroup::K_BYTES / sizeof(T);
    const auto right = descriptors(b, Own::first_column());
    const auto issue = [&](auto is_down, const auto& left) {
#pragma unroll
      for (int band = 0; band < Own::BANDS; ++band)
        for_each_width<Own::WIDTH>([&](int first, auto width) {
          warpgroup::Instruction<decltype(width)::VALUE>::fence(acc.sums[band] + first / 2);
        });
#pragma unroll
      for (int i = 0; i < K / SLICE * Own::BANDS; ++i) {
        const int band = i % Own::BANDS, k = i / Own::BANDS;
        for_each_width<Own::WIDTH>([&](int first, auto width) {
          warpgroup::Instruction<decltype(width)::VALUE>::template multiply<
              T, decltype(is_down)::VALUE, B::IS_TRANSPOSED>(
              acc.sums[band] + first / 2, left(band, k), right(first, k * SLICE), adds || k > 0);
        });
      }
      warpgroup::commit();
      if (b.is_being_read) *b.is_being_read = true;
    };
    if constexpr (is_shared<A>) {
      const auto left = descriptors(a, Own::Rows::warp() / 4 * warpgroup::ROWS);
      issue(Constant<A::IS_TRANSPOSED>{},
            [&](int band, int k) { return left(band * Own::DOWN * 16, k * SLICE); });
    } else {
      // An earlier product may still be reading these registers.
      warpgroup::retire<0>();
      uint32 words[Own::BANDS][K / SLICE][4];
#pragma unroll
      for (int i = 0; i < Own::BANDS * K / SLICE * 4; ++i) {
        const int band = i / 4 % Own::BANDS, k = i / 4 / Own::BANDS;
        words[band][k][i % 4] = fresh(Words<T, false>::of(a, band, k).at[i % 4]);
      }
      issue(Constant<false>{}, [&](int band, int k) -> const uint32* { return words[band][k]; });
    }
  }
#endif
};

}  // namespace types

// WGMMA takes 64 rows at a time. It reads down the rows of memory only in 16 bits, and then only
// from the start of a panel.
template <int M, int N, class A, class B>
WS_CONSTEXPR bool suits_warpgroups() {
  constexpr bool CAN_TRANSPOSE = sizeof(ElementOf<B>) == 2;
  if constexpr (is_shared<A>)
    if (A::IS_TRANSPOSED && !CAN_TRANSPOSE) return false;
  constexpr int WIDTH = Bands<M, N>::WIDTH;
  return HAS_WARPGROUPS && Bands<M, N>::DOWN >= 4 &&
         (!B::IS_TRANSPOSED || (CAN_TRANSPOSE && WIDTH % 64 == 0));
}

// Without `adds`, the accumulator holds zeros.
template <int M, int N, class A, class B>
WS_INLINE auto multiply(Accumulator<M, N>& acc, const A& a, const B& b, bool adds) {
  using T = Multiplied<ElementOf<A>>;
  constexpr int K = ColumnsOf<A>::SIZE;
  static_assert(is_narrow_float<T>, "dot takes bf16, fp16 or FP8; cast its operands");
  static_assert(is_same<T, Multiplied<ElementOf<B>>>, "the operands of dot differ in type");
  static_assert(RowsOf<A>::SIZE == M && ColumnsOf<B>::SIZE == N && RowsOf<B>::SIZE == K,
                "dot takes M by K and K by N, and gives M by N; is a trans missing?");
  static_assert(K % (sizeof(ElementOf<A>) == 1 ? 32 : 16) == 0,
                "a product's K is a multiple of 16, or of 32 in FP8");
  if constexpr (!is_shared<B>) {
    // It keeps the direction in which its runs lie.
    constexpr bool IS_DOWN = LayoutOf<B>::Rows::RUN > LayoutOf<B>::Columns::RUN;
    using Staged = Shared<T, IS_DOWN ? N : K, IS_DOWN ? K : N, IS_DOWN>;
    __shared__ __align__(1024) uint8 operand[Staged::BYTES];
    const auto tile = converted<T>(to_tile(b));
    if constexpr (IS_DOWN)
      trans(Staged(operand)).write(flip(tile));
    else
      Staged(operand).write(tile);
    publish_to_tensor_cores();
    sync_block();
    multiply(acc, a, Staged(operand), adds);
    retire_products<0>();
    sync_block();
  } else {
    const auto left = [&] {
      if constexpr (is_shared<A>)
        return a;
      else
        return fit<LeftLayout<T, M, N, K>>(cast<T>(a));
    }();
    using Right = decltype(trans(b));
#ifdef WS_HAS_WARPGROUPS
    if constexpr (suits_warpgroups<M, N, Plain<decltype(left)>, Right>())
      Products::by_warpgroups<K>(acc, left, trans(b), adds);
    else
#endif
      Products::by_warps<K>(acc, left, trans(b));
  }
}

// Adds the product to `acc`.
template <class A, class B, class Sums>
WS_INLINE void dot(const A& a, const B& b, Sums& acc) {
  static_assert(Of<Sums>::KIND == Kind::accumulator, "dot adds to what accumulator<M, N>() gives");
  multiply(acc, a, b, true);
}

template <class A, class B>
WS_INLINE auto dot(const A& a, const B& b) {
  Accumulator<RowsOf<A>::SIZE, ColumnsOf<B>::SIZE> acc;
  multiply(acc, a, b, false);
  return acc.tile();
}

}  // namespace language
