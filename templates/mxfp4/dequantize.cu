// clang-format off
/* warpsmith
format = 1
kernel = "mxfp4_dequantize"
about = "gives the values of MXFP4 matrices in a checkpoint's layout"

[parameters]
OUT = { type = "dtype", one_of = ["bf16", "fp16", "fp32"], default = "bf16", about = "type of out" }

[arguments]
codes = "View<const uint8>"
scales = "View<const uint8>"
out = "View<OUT>"
matrices = "int32"
rows = "int32"
columns = "int32"
*/
#include "formats/mxfp4.cuh"

using Out = {{OUT}};
// clang-format on

constexpr int THREADS = 256;
constexpr int WARPS = THREADS / WARP_SIZE;

WS_INLINE float value_of(uint32 code, uint32 scale) {
  // The two ends are a subnormal number and NaN, which both have the first bit of a mantissa.
  const uint32 factor = scale << 23 | (scale % 255 == 0) << 22;
  return bit_cast<float>(mxfp4::spread(code) << 16) * 0x1p126f * bit_cast<float>(factor);
}

// clang-format off
extern "C" __global__ void __launch_bounds__(THREADS) mxfp4_dequantize({{arguments}}) {
  // clang-format on
  ws::pdl_launch_dependents();
  ws::pdl_wait();
  for (int64 i = block_index() * WARPS + thread_index() / WARP_SIZE;
       i < static_cast<int64>(matrices) * rows; i += block_count() * WARPS) {
    const int matrix = i / rows, row = i % rows;
    for (int column = 2 * lane_index(); column < columns; column += 2 * WARP_SIZE) {
      const uint32 byte = codes(matrix, row, column / 2);
      const uint32 scale = scales(matrix, row, column / mxfp4::BLOCK);
      const Vector<Out, 2> pair = narrow<Out>(value_of(byte, scale), value_of(byte >> 4, scale));
      out(matrix, row, column) = pair.at[0];
      out(matrix, row, column + 1) = pair.at[1];
    }
  }
}
