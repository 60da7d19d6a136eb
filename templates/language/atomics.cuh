// Atomics on places, and histograms.
#pragma once
#include "language/memory.cuh"
// clang-format off
#include "language/{{vendor}}_atomics.cuh"
// clang-format on

namespace language {

template <class T>
using Unsigned = Either<sizeof(T) == 2, uint16, Either<sizeof(T) == 4, uint32, uint64>>;

template <class T>
constexpr bool is_atomic_integer = is_same<T, int32> || is_same<T, uint32> || is_same<T, int64>;
template <class T>
constexpr bool is_atomic_float = is_same<T, fp32> || is_same<T, bf16> || is_same<T, fp16>;

// For what no instruction does on every target. The first guess is zero, which spares a load.
template <bool IS_SYSTEM, class T, class Change>
WS_INLINE T update(T* at, const Change& change) {
  using Word = Unsigned<T>;
  for (Word seen = 0;;) {
    const Word next = bit_cast<Word>(convert<T>(change(convert<Wide<T>>(bit_cast<T>(seen)))));
    const Word found = vendor::atomic_cas<IS_SYSTEM>(reinterpret_cast<Word*>(at), seen, next);
    if (found == seen) return bit_cast<T>(seen);
    seen = found;
  }
}

template <class W, class Act, class Mask, class... Operands>
WS_INLINE auto act_on_each(const W& window, const Act& act, const Mask& mask,
                           const Operands&... operands) {
  using T = typename W::T;
  Tile<T, typename W::Rows, typename W::Columns> before{};
#pragma unroll
  for (int i = 0; i < before.COUNT; ++i) {
    const int r = i / W::Columns::COUNT, c = i % W::Columns::COUNT;
    if (is_owner<typename W::Rows, typename W::Columns>() & window.has(r, c) & mask.get(r, c))
      before.held.set(i, act(reinterpret_cast<T*>(window.template at<1>(r, c)),
                             operands.held.raw(operands.index(r, c))...));
  }
  return before;
}

// On one element the block acts once, after its earlier accesses and before its later ones. That
// is what a lock or a counter of finished blocks needs. On a tile nothing is ordered.
template <class P, class Act, class Mask, class First, class... Rest>
WS_INLINE auto atomically(const P& place, const Act& act, const Mask& mask, const First& first,
                          const Rest&... rest) {
  using T = Plain<typename P::Element>;
  static_assert(is_atomic_integer<T> || is_atomic_float<T>,
                "an atomic takes int32, uint32, int64, fp32, bf16 or fp16");
  static_assert(is_same<ElementOf<Mask>, bool>, "a mask is a bool, or a tile of them");
  using L = typename Destination<P, decltype(oriented<P>(first))>::Type;
  if constexpr (is_one_element<P>) {
    Wide<T>* const before = scratch<Wide<T>, 1>();
    await_own_writes();
    sync_block();
    if (thread_index() == 0) {
      vendor::fence<P::IS_SYMMETRIC>();
      *before = convert<Wide<T>>(place.base.is_inside && mask
                                     ? act(place.base.data, convert<T>(first), convert<T>(rest)...)
                                     : T{});
      vendor::fence<P::IS_SYMMETRIC>();
    }
    sync_block();
    const Wide<T> value = *before;
    sync_block();
    return value;
  } else {
    using Rows = typename L::Rows;
    using Columns = typename L::Columns;
    const auto before =
        act_on_each(Window<L, P>(place), act, fit<L>(oriented<P>(mask)),
                    fit<L>(cast<T>(oriented<P>(first))), fit<L>(cast<T>(oriented<P>(rest)))...);
    // Only the owners have the values, and passing them on would wait for every atomic. So that is
    // left to a caller who uses them.
    if constexpr ((Rows::THREAD_BITS | Columns::THREAD_BITS) == THREADS - 1)
      return before;
    else
      return formula<T, Rows, Columns>([before](auto layout) {
        using To = decltype(layout);
        return exchanged<typename To::Rows, typename To::Columns>(before);
      });
  }
}

// clang-format off
{{#each [["add", "old + wide"], ["max", "maximum(old, wide)"], ["min", "minimum(old, wide)"]]}}
template <class P, class X, class Mask = bool>
WS_INLINE auto atomic_{{this.[0]}}(const P& place, const X& values, const Mask& mask = true) {
  const auto act = [](auto* at, auto value) {
    using T = decltype(value);
    if constexpr (is_atomic_integer<T> {{#if (eq this.[0] "add")}}|| is_same<T, fp32>{{/if}}) {
      return vendor::atomic_{{this.[0]}}<P::IS_SYMMETRIC>(at, value);
    } else {
      const float wide = convert<float>(value);
      return update<P::IS_SYMMETRIC>(at, [=](float old) { return {{this.[1]}}; });
    }
  };
  return atomically(place, act, mask, values);
}
{{/each}}

{{#each ["and", "or", "xor", "xchg"]}}
template <class P, class X, class Mask = bool>
WS_INLINE auto atomic_{{this}}(const P& place, const X& values, const Mask& mask = true) {
  using T = Plain<typename P::Element>;
  {{#if (eq this "xchg")}}
  static_assert(sizeof(T) >= 4, "atomic_xchg takes elements of 32 or 64 bits");
  {{else}}
  static_assert(is_atomic_integer<T>, "atomic_{{this}} takes int32, uint32 or int64");
  {{/if}}
  using Word = Unsigned<T>;
  const auto act = [](T* at, T value) {
    return bit_cast<T>(vendor::atomic_{{this}}<P::IS_SYMMETRIC>(reinterpret_cast<Word*>(at), bit_cast<Word>(value)));
  };
  return atomically(place, act, mask, values);
}
{{/each}}
// clang-format on

// Compares bits.
template <class P, class Expected, class X>
WS_INLINE auto atomic_cas(const P& place, const Expected& expected, const X& values) {
  using T = Plain<typename P::Element>;
  using Word = Unsigned<T>;
  const auto act = [](T* at, T value, T wanted) {
    return bit_cast<T>(vendor::atomic_cas<P::IS_SYMMETRIC>(
        reinterpret_cast<Word*>(at), bit_cast<Word>(wanted), bit_cast<Word>(value)));
  };
  return atomically(place, act, true, values, expected);
}

// How often each number from 0 to BINS - 1 occurs. Others are not counted.
template <int BINS, class X>
WS_INLINE auto histogram(const X& x) {
  static_assert(!is_same<Wide<ElementOf<X>>, fp32>, "histogram takes whole numbers");
  // Without runs, a warp that adds them to a tensor touches few lines of the cache.
  using Bins = typename Blocked<1, BINS, 1>::Columns;
  using L = Layout<Absent, Bins>;
  const auto values = to_tile(x);
  int* const counts = scratch<int, BINS>();
  for (int bin = thread_index(); bin < BINS; bin += THREADS) counts[bin] = 0;
  sync_block();
  for_each(
      [&](int64 bin) {
        if (bin >= 0 && bin < BINS) ws::atomic_increment_shared(counts + bin);
      },
      values);
  sync_block();
  TileIn<int, L> tile;
#pragma unroll
  for (int i = 0; i < tile.COUNT; ++i)
    tile.held.set(i, Bins::holds(i) ? counts[Bins::first() + Bins::offset(i)] : 0);
  sync_block();
  return tile;
}

}  // namespace language
