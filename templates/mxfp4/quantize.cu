// clang-format off
/* warpsmith
format = 1
kernel = "mxfp4_quantize"
about = "rounds matrices to MXFP4, in a checkpoint's layout"

[parameters]
DTYPE = { type = "dtype", one_of = ["bf16", "fp16", "fp32"], default = "bf16", about = "type of x" }

[arguments]
x = "View<const DTYPE>"
codes = "View<uint8>"
scales = "View<uint8>"
matrices = "int32"
rows = "int32"
columns = "int32"
may_clip = "int32"
*/
// clang-format on
#include "formats/mxfp4.cuh"

constexpr int THREADS = 256;
// A lane takes a byte of codes, so this many take a block.
constexpr int TEAM = mxfp4::BLOCK / 2;

// The biased exponent of a block's scale. `largest` is the bits of its largest magnitude.
WS_INLINE int scale_of(uint32 largest, bool may_clip) {
  if (largest >= 0x7f800000) return 255;
  // The largest code is 1.5 times 2^2, and a greater mantissa needs the next power.
  const bool would_clip = (largest & 0x7fffff) > 0x400000;
  return ws::max((largest >> 23) - 2 + (would_clip && !may_clip), 0);
}

// The nearest code, with a tie going to the even one.
WS_INLINE uint32 code_of(float x, int scale) {
  const float size = magnitude(x) * bit_cast<float>((254 - scale) << 23);
  const uint32 steps = (size > 0.25f) + (size >= 0.75f) + (size > 1.25f) + (size >= 1.75f) +
                       (size > 2.5f) + (size >= 3.5f) + (size > 5.0f);
  return scale == 255 ? 0 : bit_cast<uint32>(x) >> 31 << 3 | steps;
}

// clang-format off
extern "C" __global__ void __launch_bounds__(THREADS) mxfp4_quantize({{arguments}}) {
  // clang-format on
  ws::pdl_launch_dependents();
  ws::pdl_wait();
  constexpr int WARPS = THREADS / WARP_SIZE;
  for (int64 i = block_index() * WARPS + thread_index() / WARP_SIZE;
       i < static_cast<int64>(matrices) * rows; i += block_count() * WARPS) {
    const int matrix = i / rows, row = i % rows;
    for (int first = 0; first < columns; first += 2 * WARP_SIZE) {
      const int column = first + 2 * lane_index();
      const bool is_inside = column < columns;
      const float even = is_inside ? widen(x(matrix, row, column)) : 0.0f;
      const float odd = is_inside ? widen(x(matrix, row, column + 1)) : 0.0f;

      // As whole numbers, magnitudes keep their order, and NaN is the largest.
      int largest = ws::max(bit_cast<int>(even) & 0x7fffffff, bit_cast<int>(odd) & 0x7fffffff);
#pragma unroll
      for (int mask = 1; mask < TEAM; mask *= 2)
        largest = ws::max(largest, ws::shuffle_xor(largest, mask));
      const int scale = scale_of(largest, may_clip);
      if (!is_inside) continue;
      codes(matrix, row, column / 2) = code_of(even, scale) | code_of(odd, scale) << 4;
      if (column % mxfp4::BLOCK == 0) scales(matrix, row, column / mxfp4::BLOCK) = scale;
    }
  }
}
