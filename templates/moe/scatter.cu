// clang-format off
/* warpsmith
format = 1
kernel = "scatter"
about = "copies each token to its rows, quantising it to FP8 if the types differ"

[parameters]
HIDDEN = { type = "int", min = 8, max = 1073741824, multiple_of = 8, about = "channels of a token" }
TOP_K = { type = "int", min = 0, max = 32, about = "rows of a token; 0 keeps it in its own row" }
DTYPE = { type = "dtype", one_of = ["bf16", "fp16", "fp32", "e4m3fn", "e4m3fnuz"], default = "bf16", about = "type of the tokens" }
OUT = { type = "dtype", one_of = ["bf16", "fp16", "e4m3fn", "e4m3fnuz"], default = "e4m3fn", about = "type of the rows" }
SCALE = { type = "dtype", one_of = ["fp32", "bf16", "fp16", "uint8", "int32"], default = "fp32", about = "type of the scales of FP8 tokens; uint8 is e8m0, and int32 packs four of those" }

[arguments]
x = "View<const DTYPE>"
x_scales = "View<const SCALE>"
rows = "View<const int32>"
out = "View<OUT>"
out_scales = "View<fp32>"
tokens = "int32"
out_rows = "int32"
scale_is_given = "int32"
*/
#include "moe/scatter.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) scatter({{arguments}}) {
  // clang-format on
  admit_next_kernel();
  await_previous_kernel();

  for (int64 item = block_index(); item < static_cast<int64>(tokens) * CHUNKS;
       item += block_count()) {
    const int token = item / CHUNKS;
    uint32 targets[COPIES];
#pragma unroll
    for (int i = 0; i < COPIES; ++i) targets[i] = TOP_K == 0 ? token : rows(token, i);
    const TokenPiece piece(item, x, x_scales, scale_is_given ? out_scales.data : nullptr);
#pragma unroll
    for (int i = 0; i < COPIES; ++i)
      piece.write(targets[i], out, out_rows, out_scales, scale_is_given);
  }
}
