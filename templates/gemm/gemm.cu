// A persistent, warp-specialised GEMM. tma/block.cuh gives each warp its role:
//
//   producer warps      find the block's tiles           scheduler.cuh, tma/dynamic_schedule.cuh
//                       and fill the stages by TMA       tma/producer.cuh, tma/pipeline.cuh
//                       or gather a layer's tokens       tma/gather.cuh
//   consumer warpgroups multiply each k-block            TARGET/consumer.cuh
//                       apply scales and the activation  epilogue.cuh, activations/
//                       and store the tile               tma/store.cuh
//
// On sm_90a the consumers issue WGMMA themselves (sm_90a/main_loop.cuh, and packed.cuh and
// packed_fp8.cuh for packed weights). On sm_100a one more warp issues tcgen05, and the consumers
// read tensor memory. problem.cuh has the parameters, and formats/ the weights' formats.
// clang-format off
/* warpsmith
format = 1
kernel = "gemm"
about = "out = a times b transposed, dense or grouped, by WGMMA or tcgen05 and tensor copies"
targets = ["sm_90a", "sm_100a", "sm_103"]
shared_bytes = "SHARED_BYTES"

[parameters]
#include "gemm/parameters.toml"
TILE_M = { type = "int", min = 8, max = 256, multiple_of = 8, default = 128, about = "rows of a tile" }
TILE_N = { type = "int", min = 16, max = 256, multiple_of = 16, default = 128, about = "output channels of a tile" }
MMA_N = { type = "int", min = 8, max = 256, multiple_of = 8, default = 128, about = "width of one matrix instruction" }
SWAPPED = { type = "bool", default = false, about = "for few tokens: they lie along the instruction's width" }
ROW_STEPS = { type = "int", min = 1, max = 16, default = 1, about = "heights in which a swapped tile comes; each takes the least that covers its rows" }
GATHERED = { type = "bool", default = false, about = "`sources` names the row of a that each row of the GEMM reads" }
PAIR = { type = "choice", one_of = ["none", "share_a", "share_b"], default = "none", about = "two blocks load one operand's tile together; with tcgen05 they also multiply together" }
SPLIT_K = { type = "int", min = 1, max = 8, default = 1, about = "blocks that share one swapped tile's K" }
STORE_PASSES = { type = "int", min = 1, max = 5, default = 1, about = "passes in which a tile leaves; more leave room for more stages" }
BLOCKS_PER_SM = { type = "int", min = 1, max = 2, default = 1, about = "blocks that must fit an SM's registers" }
SHARED_BYTES = { type = "int", min = 16384, max = 232448, default = 232448, about = "shared memory of a block, filled with stages" }

[arguments]
a = "TensorMap"
b = "TensorMap"
up = "TensorMap"
a_scales_map = "TensorMap"
out_map = "TensorMap"
#include "gemm/arguments.toml"
b_atoms = "View<const uint8>"
up_atoms = "View<const uint8>"
a_code_scales = "View<const uint8>"
tile_counter = "View<int32>"
tokens = "View<const DTYPE>"
token_count = "int32"
sources = "View<const int32>"
group_ids = "View<const int32>"
listed_groups = "int32"
groups_are_ready = "int32"
tile_rows = "int32"
box_rows = "int32"
streams_weights = "int32"
a_scales_are_mapped = "int32"
out_is_aligned = "int32"
*/
#include "gemm/tma/block.cuh"
{{#if epilogue}}
#include "gemm/user_epilogue.cuh"
{{/if}}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) gemm({{arguments}}) {
  extern __shared__ __align__(1024) uint8 memory[];
  {{#if epilogue}}
  UserHooks hooks{ {}, { {{epilogue.names}} } };
  {{else}}
  NoHooks hooks;
  {{/if}}
  run_gemm(memory, hooks, {{names}});
}
// clang-format on
