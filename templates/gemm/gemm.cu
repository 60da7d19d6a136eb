// clang-format off
/* warpsmith
format = 1
kernel = "gemm"
about = "out = a times b transposed, dense or grouped, by WGMMA or tcgen05 and tensor copies"
targets = ["sm_90a", "sm_100a"]
shared_bytes = "SHARED_BYTES"

[parameters]
#include "gemm/parameters.toml"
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
#include "gemm/arguments.toml"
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
