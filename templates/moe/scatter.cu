// clang-format off
/* warpsmith
format = 1
kernel = "scatter"
about = "copies each token to its rows, quantising it to FP8 if the types differ"

[parameters]
HIDDEN = { type = "int", min = 8, max = 1073741824, multiple_of = 8, about = "channels of a token" }
TOP_K = { type = "int", min = 0, max = 32, about = "rows of a token; 0 keeps it in its own row" }
#include "moe/scatter_parameters.toml"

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
  ws::pdl_launch_dependents();
  ws::pdl_wait();

  for (int64 item = block_index(); item < static_cast<int64>(tokens) * CHUNKS;
       item += block_count()) {
    const int token = item / CHUNKS;
    uint32 targets[COPIES];
#pragma unroll
    for (int i = 0; i < COPIES; ++i) targets[i] = TOP_K == 0 ? token : rows(token, i);
    const TokenVector vector(item, x, x_scales, scale_is_given ? out_scales.data : nullptr);
#pragma unroll
    for (int i = 0; i < COPIES; ++i)
      vector.write(targets[i], out, out_rows, out_scales, scale_is_given);
  }
}
