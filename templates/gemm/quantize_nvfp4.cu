// clang-format off
/* warpsmith
format = 1
kernel = "quantize_nvfp4"
about = "rounds a GEMM's rows to NVFP4, each with an fp32 scale of its own"

[parameters]
K = { type = "int", min = 8, max = 1073741824, multiple_of = 8, about = "columns of a row" }
DTYPE = { type = "dtype", one_of = ["bf16", "fp16"], default = "bf16", about = "type of x" }

[arguments]
x = "View<const DTYPE>"
codes = "View<uint8>"
block_scales = "View<uint8>"
row_scales = "View<fp32>"
counts = "View<const int32>"
batches = "int32"
rows = "int32"
*/
#include "include/fp8.cuh"

using T = {{DTYPE}};
constexpr int K = {{K}};
// clang-format on
constexpr int THREADS = 256, WARPS = THREADS / WARP_SIZE, BLOCK = 16;
// The results are padded with zeros to whole k-blocks.
constexpr int BLOCKS = ceil_div(K, 256) * 256 / BLOCK;
constexpr float LARGEST_CODE = 6.0f;

// Gives the largest magnitude's bits. As whole numbers they keep their order, and NaN is the
// largest.
WS_INLINE uint32 read_block(const T* row, int block, float (&values)[BLOCK]) {
  int largest = 0;
#pragma unroll
  for (int half = 0; half < BLOCK; half += 8) {
    const int column = block * BLOCK + half;
    const Vector<T, 8> eight = column < K ? load<8>(row + column) : Vector<T, 8>{};
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      values[half + i] = widen(eight.at[i]);
      largest = ws::max(largest, bit_cast<int>(magnitude(values[half + i])));
    }
  }
  return largest;
}

// The nearest, with a tie going to the even one. Times 2^-126, a code is bits 22 to 24 of a float.
WS_INLINE uint32 code_of(float x) {
  const uint32 bits = bit_cast<uint32>(-max_of(-magnitude(x), -LARGEST_CODE) * 0x1p-126f);
  return bit_cast<uint32>(x) >> 31 << 3 | (bits + 0x1fffff + (bits >> 22 & 1)) >> 22;
}

// A block to a row. Without `counts` all rows are in use.
// clang-format off
extern "C" __global__ void __launch_bounds__(THREADS) quantize_nvfp4({{arguments}}) {
  // clang-format on
  __shared__ uint32 of_warps[WARPS];
  ws::pdl_launch_dependents();
  ws::pdl_wait();
  for (int64 item = block_index(); item < int64{batches} * rows; item += block_count()) {
    const int batch = item / rows, row = item % rows;
    if (counts.data && row >= counts(batch)) continue;
    float values[BLOCK];
    int largest = 0;
    for (int block = thread_index(); block < BLOCKS; block += THREADS)
      largest = ws::max(largest, read_block(x.row(batch, row), block, values));
    largest = warp_max(largest);
    sync_block();
    if (lane_index() == 0) of_warps[thread_index() / WARP_SIZE] = largest;
    sync_block();
    largest = warp_max(of_warps[lane_index() % WARPS]);

    // The row's largest block gets the largest e4m3 scale. A row that is not finite gives NaN.
    const float row_scale =
        max_of(bit_cast<float>(largest), 1e-30f) / (LARGEST_CODE * FP8_MAX<e4m3fn>);
    if (thread_index() == 0)
      row_scales(batch, row, 0) = largest < 0x7f800000 ? row_scale : bit_cast<float>(0x7fffffff);
    for (int block = thread_index(); block < BLOCKS; block += THREADS) {
      const float own = bit_cast<float>(read_block(x.row(batch, row), block, values));
      const e4m3fn scale = narrow<e4m3fn>(own * reciprocal(LARGEST_CODE * row_scale), 0.0f).at[0];
      const float inverse = widen(scale) > 0.0f ? reciprocal(widen(scale) * row_scale) : 0.0f;
      Vector<uint32, 2> words = {};
#pragma unroll
      for (int i = 0; i < BLOCK; ++i) words.at[i / 8] |= code_of(values[i] * inverse) << i % 8 * 4;
      reinterpret_cast<Vector<uint32, 2>*>(codes.row(batch, row))[block] = words;
      block_scales(batch, row, block) = bit_cast<uint8>(scale);
    }
  }
}
