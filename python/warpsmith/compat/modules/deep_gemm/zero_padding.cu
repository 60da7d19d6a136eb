// clang-format off
/* warpsmith
format = 1
kernel = "zero_padding"
about = "zeroes the rows that pad each group of a contiguous layout to its alignment"
threads = 256

[parameters]
T = { type = "dtype" }

[arguments]
row_ids = "View<const int32>"
out = "View<T>"
rows = "int32"
columns = "int32"
alignment = "int32"
*/
#include "include/tile.cuh"

constexpr int ROWS_OF_A_BLOCK = 4;
constexpr int THREADS_OF_A_ROW = {{threads}} / ROWS_OF_A_BLOCK;

WS_KERNEL zero_padding({{arguments}}) {
  // clang-format on
  const int64 row = int64{ROWS_OF_A_BLOCK} * block_index() + thread_index() / THREADS_OF_A_ROW;
  // Engines reserve many more tiles than they fill, and DeepGEMM skips those too.
  if (row >= rows || row_ids(row) >= 0 || row_ids(row - row % alignment) < 0) return;
  for (int64 column = thread_index() % THREADS_OF_A_ROW; column < columns;
       column += THREADS_OF_A_ROW)
    out(row, column) = {};
}
