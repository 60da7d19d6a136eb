// clang-format off
/* warpsmith
format = 1
kernel = "mxfp4_row_scales"
about = "finds the scale of each row of MXFP4 weights for FP8 activations, and counts the rows that it would round"

[arguments]
codes = "View<const uint8>"
scales = "View<const uint8>"
row_scales = "View<fp32>"
rounded_rows = "View<int32>"
matrices = "int32"
rows = "int32"
columns = "int32"
*/
// clang-format on
#include "include/folded_scales.cuh"

constexpr int THREADS = 256;
constexpr int WARPS = THREADS / WARP_SIZE;
constexpr int BLOCK_BYTES = 16;

// A warp to a row.
// clang-format off
extern "C" __global__ void __launch_bounds__(THREADS) mxfp4_row_scales({{arguments}}) {
  // clang-format on
  ws::pdl_launch_dependents();
  ws::pdl_wait();
  for (int64 i = block_index() * WARPS + thread_index() / WARP_SIZE;
       i < static_cast<int64>(matrices) * rows; i += block_count() * WARPS) {
    const int matrix = i / rows, row = i % rows;
    // A block of zeros may have any scale.
    uint32 largest = 0;
    for (int byte = lane_index(); byte < columns / 2; byte += WARP_SIZE) {
      const uint32 scale = scales(matrix, row, byte / BLOCK_BYTES);
      if ((codes(matrix, row, byte) & 0x77) != 0 || scale == 255) largest = ws::max(largest, scale);
    }
    const float row_scale = folded::row_scale(warp_max(largest));

    bool rounds = false;
    for (int column = lane_index(); column < columns; column += WARP_SIZE) {
      const int lack = -folded::height(scales(matrix, row, column / 2 / BLOCK_BYTES), row_scale);
      const uint32 code = codes(matrix, row, column / 2) >> column % 2 * 4 & 7;
      rounds |= folded::doubled(folded::shrunk(code, lack)) << ws::clamp(lack, 0, 5) !=
                folded::doubled(code);
    }
    const bool is_rounded = ws::ballot(rounds) != 0 && row_scale == row_scale;
    if (lane_index() == 0) {
      row_scales(matrix, row) = row_scale;
      if (is_rounded) ws::atomic_fetch_increment(rounded_rows.data);
    }
  }
}
