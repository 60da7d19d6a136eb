// clang-format off
/* warpsmith
format = 1
kernel = "gemm_warp"
about = "the same product by mma.sync or MFMA, for every target"
shared_bytes = "SHARED_BYTES"

[parameters]
N = { type = "int", min = 1, max = 1073741824, about = "output channels" }
K = { type = "int", min = 8, max = 1073741824, multiple_of = 8, about = "depth of the sum" }
DTYPE = { type = "dtype", one_of = ["bf16", "fp16", "e4m3fn", "e4m3fnuz"], default = "bf16", about = "type of a and b" }
OUT = { type = "dtype", one_of = ["bf16", "fp16", "fp32", "e4m3fn", "e4m3fnuz"], default = "bf16", about = "type of out; see OUT_SCALES for FP8" }
A_SCALES = { type = "choice", one_of = ["none", "row", "block"], default = "none", about = "what one scale of a covers; a block is 1x128" }
B_SCALES = { type = "choice", one_of = ["none", "tensor", "row", "block", "row_block", "mxfp4"], default = "none", about = "what one scale of b covers; a block is 128x128, a row_block 1x128, and mxfp4 means packed weights" }
A_SCALE = { type = "dtype", one_of = ["fp32", "bf16", "fp16", "uint8", "int32"], default = "fp32", about = "type of the scales of a; uint8 is e8m0, and int32 packs four of those" }
B_SCALE = { type = "dtype", one_of = ["fp32", "bf16", "fp16", "uint8", "int32"], default = "fp32", about = "type of the scales of b; uint8 is e8m0, and int32 packs four of those" }
OUT_SCALES = { type = "choice", one_of = ["block", "tensor"], default = "block", about = "an FP8 result gets a scale per 128 channels, or is divided by a given one" }
GROUPING = { type = "choice", one_of = ["dense", "ends", "row_ids", "masked"], default = "dense", about = "how rows are assigned to matrices of b" }
GATED = { type = "bool", default = false, about = "out joins a b^T and a up^T by ACTIVATION" }
INTERLEAVED = { type = "bool", default = false, about = "b and up take turns in one matrix, eight rows at a time" }
ACTIVATION = { type = "choice", one_of = ["silu", "clamped_silu", "limited_silu", "gelu", "gelu_tanh"], default = "silu", about = "of a gated product" }
BIASED = { type = "bool", default = false, about = "each output channel of b and up has a bias" }
TILE_M = { type = "int", min = 16, max = 128, multiple_of = 16, default = 64, about = "rows of a tile" }
TILE_N = { type = "int", min = 32, max = 256, multiple_of = 32, default = 128, about = "output channels of a tile" }
WARPS_M = { type = "int", min = 1, max = 4, default = 2, about = "warps along the rows" }
WARPS_N = { type = "int", min = 1, max = 8, default = 2, about = "warps along the channels" }
BLOCKS_PER_SM = { type = "int", min = 1, max = 4, default = 1, about = "blocks that must fit an SM's registers" }
SHARED_BYTES = { type = "int", min = 4096, max = 232448, default = 65536, about = "shared memory of a block, filled with stages" }

[arguments]
a = "View<const DTYPE>"
b = "View<const DTYPE>"
up = "View<const DTYPE>"
out = "View<OUT>"
a_scales = "View<const A_SCALE>"
b_scales = "View<const B_SCALE>"
up_scales = "View<const B_SCALE>"
out_scales = "View<fp32>"
b_bias = "View<const uint8>"
up_bias = "View<const uint8>"
bias_type = "int32"
alpha = "fp32"
limit = "fp32"
groups = "View<const int32>"
group_count = "int32"
m = "int32"
out_is_aligned = "int32"
*/
#include "gemm/warp/block.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) gemm_warp({{arguments}}) {
  extern __shared__ __align__(1024) uint8 memory[];
  admit_next_kernel();
  await_previous_kernel();
  Alone alone;
  run_product(memory, alone, {{names}});
}
// clang-format on
