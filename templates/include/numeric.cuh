// Arithmetic and warp reductions that several kernels share, on top of the vendor's wrappers.
#pragma once
// clang-format off
#include "include/{{vendor}}.cuh"
// clang-format on

// Channels that share one scale in the block-scaled format.
constexpr int SCALE_BLOCK = 128;

// The scale that maps a block's largest magnitude to FP8's largest value.
// The floor keeps an all-zero block from dividing by zero.
WS_INLINE float fp8_scale(float largest) {
  return max_of(largest, 1e-10f) * (1.0f / FP8_MAX<NativeFp8>);
}

WS_INLINE float sigmoid(float x) { return reciprocal(1.0f + exponential(-x)); }

template <class T, int COUNT>
WS_INLINE Vector<T, COUNT> narrow(const float (&values)[COUNT]) {
  Vector<Vector<T, 2>, COUNT / 2> pairs;
#pragma unroll
  for (int i = 0; i < COUNT / 2; ++i) pairs.at[i] = narrow<T>(values[2 * i], values[2 * i + 1]);
  return bit_cast<Vector<T, COUNT>>(pairs);
}

// The largest value among the lanes whose indices differ only in the bits FIRST, .., END / 2.
template <int FIRST = 1, int END = WARP_SIZE>
WS_INLINE float max_across_lanes(float value) {
#pragma unroll
  for (int mask = FIRST; mask < END; mask *= 2) value = max_of(value, ws::shuffle_xor(value, mask));
  return value;
}

WS_INLINE float sum_across_lanes(float value) {
#pragma unroll
  for (int mask = 1; mask < WARP_SIZE; mask *= 2) value += ws::shuffle_xor(value, mask);
  return value;
}

namespace ws {

// The sum over this lane and those below it.
WS_INLINE int inclusive_scan(int value) {
#pragma unroll
  for (int step = 1; step < WARP_SIZE; step *= 2) {
    const int below = shuffle(value, lane_index() - step);
    if (lane_index() >= step) value += below;
  }
  return value;
}

}  // namespace ws

// Turns COUNT counts into where each starts, and adds their sum. Called by one warp.
template <int COUNT>
WS_INLINE void counts_to_starts(int* counts) {
  int before = 0;
#pragma unroll 4
  for (int first = 0; first < COUNT; first += WARP_SIZE) {
    const int index = first + lane_index();
    const int count = index < COUNT ? counts[index] : 0;
    const int through = ws::inclusive_scan(count);
    if (index < COUNT) counts[index] = before + through - count;
    before += ws::shuffle(through, WARP_SIZE - 1);
  }
  if (lane_index() == 0) counts[COUNT] = before;
}

// An index that is an int32, or the low half of an int64. One that needs more bits gives -2.
WS_INLINE int read_index(const int32* index, bool is_wide) {
  return !is_wide || index[1] == index[0] >> 31 ? index[0] : -2;
}
