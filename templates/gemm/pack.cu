// clang-format off
/* warpsmith
format = 1
kernel = "pack"
about = "copies matrices of any strides into rows that start on 16-byte boundaries"

[parameters]
DTYPE = { type = "dtype", one_of = ["bf16", "fp16", "e4m3fn"], default = "e4m3fn", about = "element type" }

[arguments]
source = "View<const DTYPE>"
packed = "View<DTYPE>"
matrices = "int32"
rows = "int32"
columns = "int32"
*/
#include "include/nvidia.cuh"

using Element = {{DTYPE}};
// clang-format on

constexpr int THREADS = 256;
constexpr int WARPS = THREADS / WARP_SIZE;

// A warp to a row. It runs when weights are loaded, so it is plain rather than fast.
// clang-format off
extern "C" __global__ void __launch_bounds__(THREADS) pack({{arguments}}) {
  // clang-format on
  admit_next_kernel();
  await_previous_kernel();
  const int64 all_rows = static_cast<int64>(matrices) * rows;
  const int first = block_index() * WARPS + thread_index() / WARP_SIZE;
  for (int64 i = first; i < all_rows; i += block_count() * WARPS) {
    const int matrix = i / rows, row = i % rows;
#pragma unroll 4
    for (int column = lane_index(); column < columns; column += WARP_SIZE)
      packed.row(matrix, row)[column] = source(matrix, row, column);
  }
}
