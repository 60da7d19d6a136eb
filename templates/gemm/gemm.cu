// clang-format off
/* warpsmith
format = 1
kernel = "gemm"
about = "out = a times b transposed, dense or grouped, by WGMMA or tcgen05 and tensor copies"
targets = ["sm_90a", "sm_100a"]
shared_bytes = "SHARED_BYTES"

[parameters]
N = { type = "int", min = 1, max = 1073741824, about = "output channels" }
K = { type = "int", min = 8, max = 1073741824, multiple_of = 8, about = "depth of the sum" }
DTYPE = { type = "dtype", one_of = ["bf16", "fp16", "e4m3fn"], default = "bf16", about = "type of a and b" }
OUT = { type = "dtype", one_of = ["bf16", "fp16", "fp32", "e4m3fn"], default = "bf16", about = "type of out; see OUT_SCALES for FP8" }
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
TILE_M = { type = "int", min = 8, max = 256, multiple_of = 8, default = 128, about = "rows of a tile" }
TILE_N = { type = "int", min = 16, max = 256, multiple_of = 16, default = 128, about = "output channels of a tile" }
MMA_N = { type = "int", min = 8, max = 256, multiple_of = 8, default = 128, about = "width of one matrix instruction" }
SWAPPED = { type = "bool", default = false, about = "for few tokens: they lie along the instruction's width" }
PAIR = { type = "choice", one_of = ["none", "share_a", "share_b"], default = "none", about = "two blocks load one operand's tile together" }
SPLIT_K = { type = "int", min = 1, max = 8, default = 1, about = "blocks that share one swapped tile's depth" }
STORE_PASSES = { type = "int", min = 1, max = 4, default = 1, about = "pieces in which a tile leaves; more leave room for more stages" }
SHARED_BYTES = { type = "int", min = 16384, max = 232448, default = 232448, about = "shared memory of a block, filled with stages" }

[arguments]
a = "TensorMap"
b = "TensorMap"
up = "TensorMap"
a_scales_map = "TensorMap"
out_map = "TensorMap"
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
drawn = "View<int32>"
streams_weights = "int32"
a_scales_are_mapped = "int32"
out_is_aligned = "int32"
*/
#include "gemm/tma/block.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1) gemm({{arguments}}) {
  extern __shared__ __align__(1024) uint8 memory[];
  Alone alone;
  run_product(memory, alone, {{names}});
}
// clang-format on
