// The sums of a matrix product. Their type is opaque, so that a target may keep them elsewhere than
// in registers. On Hopper a product may still be running; reading them waits for it.
#pragma once
#include "language/shared.cuh"
// clang-format off
#include "include/{{vendor}}_matrix.cuh"
{{#if (eq target "sm_90a")}}
#define WS_HAS_WARPGROUPS
#include "language/warpgroup.cuh"
{{/if}}
// clang-format on

namespace language {

#ifdef WS_HAS_WARPGROUPS
constexpr bool HAS_WARPGROUPS = BLOCK_WARPS >= 4;
#else
constexpr bool HAS_WARPGROUPS = false;
#endif

// Waits for the products that read shared memory, but for the newest LAG.
template <int LAG>
WS_INLINE void retire_products() {
#ifdef WS_HAS_WARPGROUPS
  if constexpr (HAS_WARPGROUPS) warpgroup::retire<LAG>();
#endif
}

// Orders a thread's writes of shared memory before the reads of WGMMA.
WS_INLINE void publish_to_tensor_cores() {
#ifdef WS_HAS_WARPGROUPS
  fence_copy_engine();
#endif
}

// Warps go down the rows first, 16 at a time. So a row's reduction needs no barrier, and the sums
// lie as the left operand of the next product must.
template <int M, int N>
struct Bands {
  static_assert(M > 0 && N > 0 && M % 16 == 0 && N % 16 == 0,
                "a product's rows and columns are multiples of 16");
  static constexpr int DOWN = power_of_two_factor(M / 16, BLOCK_WARPS);
  static constexpr int ACROSS = power_of_two_factor(N / 16, BLOCK_WARPS / DOWN);
  static constexpr int BANDS = M / 16 / DOWN, WIDTH = N / ACROSS;
  static constexpr bool IS_NVIDIA = WARP_SIZE == 32;
  static constexpr int RUN = IS_NVIDIA ? 2 : 4, RUN_STEP = atom::FIRST_ROW_LANE;

  using Rows = AxisOf<M, 1, 16 / atom::ROWS, IS_NVIDIA ? 4 : 1, atom::ROWS, DOWN, 1>;
  using Columns = AxisOf<N, RUN, 4, RUN_STEP, WIDTH / (4 * RUN), ACROSS, DOWN>;

  // Of this warp.
  static WS_INLINE int first_row(int band) { return (band * DOWN + Rows::warp()) * 16; }
  static WS_INLINE int first_column() { return Columns::warp() * WIDTH; }
};

template <int N>
struct Constant {
  static constexpr int VALUE = N;
};

// Cuts WIDTH columns into those of instructions, and calls `f` with the start and width of each.
template <int WIDTH, int FIRST = 0, class F>
WS_INLINE void for_each_width(const F& f) {
  if constexpr (FIRST < WIDTH) {
    constexpr int PART = ws::min(next_power_of_two(WIDTH - FIRST + 1) / 2, 256);
    f(FIRST, Constant<PART>{});
    for_each_width<WIDTH, FIRST + PART>(f);
  }
}

namespace types {

template <int M, int N>
class Accumulator : public Value<Kind::accumulator, fp32, typename Bands<M, N>::Rows,
                                 typename Bands<M, N>::Columns> {
  using B = Bands<M, N>;
  using Sums = TileIn<fp32, B>;
  friend struct Products;

 public:
  WS_INLINE Accumulator() : sums{} {}
  WS_INLINE Accumulator(const Accumulator& other) : sums{} { *this = other.tile(); }
  WS_INLINE Accumulator& operator=(const Accumulator& other) { return *this = other.tile(); }

  template <class X>
  WS_INLINE Accumulator& operator=(const X& x) {
    const Sums tile = converted<fp32>(broadcast<Layout<typename B::Rows, typename B::Columns>>(x));
    await();
#pragma unroll
    for (int i = 0; i < tile.COUNT; ++i) sum_at(i) = tile.held.get(i);
    return *this;
  }

  WS_INLINE Sums tile() const {
    await();
    Sums tile;
#pragma unroll
    for (int i = 0; i < tile.COUNT; ++i) tile.held.set(i, sum_at(i));
    return tile;
  }

 private:
  WS_INLINE float& sum_at(int i) const {
    const int r = i / B::Columns::COUNT, c = i % B::Columns::COUNT;
    return sums[r / atom::ROWS][c / 4 * 4 * atom::ROWS + atom::index_of(r % atom::ROWS, c % 4)];
  }

  WS_INLINE void await() const {
#ifdef WS_HAS_WARPGROUPS
    if constexpr (B::DOWN >= 4) {
#pragma unroll
      for (int band = 0; band < B::BANDS; ++band)
        for_each_width<B::WIDTH>([&](int first, auto width) {
          warpgroup::Instruction<decltype(width)::VALUE>::await(sums[band] + first / 2);
        });
    }
#endif
  }

  // By band, in the order of the matrix instructions' registers.
  mutable float sums[B::BANDS][B::WIDTH / 4 * atom::ROWS];
};

}  // namespace types

template <int M, int N>
WS_INLINE Accumulator<M, N> accumulator() {
  return {};
}

}  // namespace language
