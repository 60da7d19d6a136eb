// clang-format off
/* warpsmith
format = 1
kernel = "pack"
about = "copies matrices between any strides; fp32 ones are multiplied by a factor"

[parameters]
DTYPE = { type = "dtype", one_of = ["bf16", "fp16", "fp32", "e4m3fn", "e4m3fnuz"], default = "bf16", about = "element type" }
OUT = { type = "dtype", one_of = ["bf16", "fp16", "fp32", "e4m3fn", "e4m3fnuz"], default = "bf16", about = "the same, or e4m3fnuz from e4m3fn, which halves the values" }

[arguments]
source = "View<const DTYPE>"
packed = "View<OUT>"
matrices = "int32"
rows = "int32"
columns = "int32"
factor = "fp32"
*/
#include "include/numeric.cuh"

using Out = {{OUT}};
// clang-format on

constexpr int THREADS = 256;
constexpr int WARPS = THREADS / WARP_SIZE;

template <class T>
WS_INLINE Out convert(T x, float factor) {
  if constexpr (is_same<T, fp32>) {
    return x * factor;
  } else if constexpr (is_same<T, Out>) {
    return x;
  } else {
    static_assert(is_same<T, e4m3fn> && is_same<Out, e4m3fnuz>, "there is no such conversion");
    // The same bits mean half as much, but for 0x80: negative zero there, and the only NaN here.
    return Out{static_cast<uint8>((x.bits & 0x7f) == 0x7f ? 0x80 : x.bits == 0x80 ? 0 : x.bits)};
  }
}

// A warp to a row. It runs when weights are loaded, so it is plain rather than fast.
// clang-format off
extern "C" __global__ void __launch_bounds__(THREADS) pack({{arguments}}) {
  // clang-format on
  ws::pdl_launch_dependents();
  ws::pdl_wait();
  const int64 all_rows = static_cast<int64>(matrices) * rows;
  const int first = block_index() * WARPS + thread_index() / WARP_SIZE;
  for (int64 i = first; i < all_rows; i += block_count() * WARPS) {
    const int matrix = i / rows, row = i % rows;
#pragma unroll 4
    for (int column = lane_index(); column < columns; column += WARP_SIZE)
      packed(matrix, row, column) = convert(source(matrix, row, column), factor);
  }
}
