// clang-format off
/* warpsmith
format = 1
kernel = "gemm_fp32"
about = "16-bit rows times a small matrix such as a router's gate, in fp32 and without tensor cores"

[parameters]
K = { type = "int", min = 8, max = 1073741824, multiple_of = 8, about = "columns of a and b" }
DTYPE = { type = "dtype", one_of = ["bf16", "fp16"], default = "bf16", about = "type of a" }
WEIGHT = { type = "dtype", one_of = ["fp32", "bf16", "fp16"], default = "fp32", about = "type of b" }
SPLIT_K = { type = "bool", default = false, about = "for few rows: a block's warps share one tile's K" }

[arguments]
a = "View<const DTYPE>"
b = "View<const WEIGHT>"
bias = "View<const uint8>"
bias_type = "int32"
out = "View<fp32>"
m = "int32"
n = "int32"
*/
#include "include/stored.cuh"

using In = {{DTYPE}};
using Weight = {{WEIGHT}};
constexpr int K = {{K}};
constexpr bool SPLIT_K = {{SPLIT_K}};
// clang-format on

constexpr int THREADS = 256;
constexpr int WARPS = THREADS / WARP_SIZE;
// A warp computes ROWS x COLUMNS outputs. Its lanes divide K, in vectors of WIDTH.
constexpr int ROWS = SPLIT_K ? 4 : 8;
constexpr int COLUMNS = SPLIT_K ? 2 : 4;
constexpr int WIDTH = 8;
constexpr int UNROLLED_STEPS = SPLIT_K ? 4 : 1;
// Without a split the warps lie side by side, and find each other's operands in the L1 cache.
constexpr int WARPS_K = SPLIT_K ? WARPS : 1;
constexpr int WARPS_M = SPLIT_K ? 1 : 4;
constexpr int WARPS_N = WARPS / WARPS_K / WARPS_M;

static_assert(ROWS * COLUMNS <= WARP_SIZE, "each output of a warp is finished by one lane");

// clang-format off
extern "C" __global__ void __launch_bounds__(THREADS) gemm_fp32({{arguments}}) {
  // clang-format on
  __shared__ float partials[WARPS][WARP_SIZE];
  const int warp = thread_index() / WARP_SIZE, lane = lane_index();
  const int column_tiles = ceil_div(n, WARPS_N * COLUMNS);
  const int64 tiles = int64{ceil_div(m, WARPS_M * ROWS)} * column_tiles;
  ws::pdl_launch_dependents();
  if constexpr (SPLIT_K) {
    // With few rows the time goes to waiting for the weights, and the L2 cache is always coherent.
    constexpr int LINE = 128 / sizeof(Weight), LINES = ceil_div(K, LINE);
    for (int i = thread_index(); block_index() < column_tiles && i < COLUMNS * LINES; i += THREADS)
      prefetch_far(b.row(ws::min(block_index() * COLUMNS + i / LINES, n - 1)) + i % LINES * LINE);
  }
  ws::pdl_wait();

  for (int64 tile = block_index(); tile < tiles; tile += block_count()) {
    const int first_row = (tile / column_tiles * WARPS_M + warp % WARPS_M) * ROWS;
    const int first_column = (tile % column_tiles * WARPS_N + warp / WARPS_M % WARPS_N) * COLUMNS;
    float accumulators[ROWS][COLUMNS] = {};
#pragma unroll UNROLLED_STEPS
    for (int k = (warp % WARPS_K * WARP_SIZE + lane) * WIDTH; k < K;
         k += WARPS_K * WARP_SIZE * WIDTH) {
      // Rows and columns past the edge repeat the last one, and are not stored.
      Vector<Weight, WIDTH> weights[COLUMNS];
#pragma unroll
      for (int c = 0; c < COLUMNS; ++c)
        weights[c] = load<WIDTH>(b.row(ws::min(first_column + c, n - 1)) + k);
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
        const Vector<In, WIDTH> values = load<WIDTH>(a.row(ws::min(first_row + r, m - 1)) + k);
#pragma unroll
        for (int i = 0; i < WIDTH * COLUMNS; ++i) {
          float& sum = accumulators[r][i % COLUMNS];
          sum = ws::fma(widen(values.at[i / COLUMNS]), widen(weights[i % COLUMNS].at[i / COLUMNS]),
                        sum);
        }
      }
    }

    float result = 0.0f;
#pragma unroll
    for (int i = 0; i < ROWS * COLUMNS; ++i) {
      const float sum = sum_across_lanes(accumulators[i / COLUMNS][i % COLUMNS]);
      if (lane == i) result = sum;
    }
    if constexpr (SPLIT_K) {
      partials[warp][lane] = result;
      sync_block();
      result = 0.0f;
#pragma unroll
      for (int other = 0; other < WARPS; ++other) result += partials[other][lane];
      sync_block();
    }
    const int row = first_row + lane / COLUMNS, column = first_column + lane % COLUMNS;
    if (warp % WARPS_K == 0 && lane < ROWS * COLUMNS && row < m && column < n)
      out(row, column) = result + (bias.data ? read_bias(&bias(column), bias_type) : 0.0f);
  }
}
