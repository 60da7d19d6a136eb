// A persistent GEMM in which all warps have the same role. For each tile, warp/block.cuh has them
//
//   find the tile                     scheduler.cuh
//   multiply by mma.sync or MFMA      warp/main_loop.cuh, or AMD's own cdna/main_loop.cuh
//   add up the parts of a split K     warp/split_k.cuh
//   apply scales and the activation   epilogue.cuh, activations/
//   store through shared memory       staging.cuh
//
// problem.cuh has the parameters, and formats/ the weights' formats.
// clang-format off
/* warpsmith
format = 1
kernel = "gemm_warp"
about = "the same GEMM by mma.sync or MFMA, for every target"
shared_bytes = "SHARED_BYTES"

[parameters]
#include "gemm/parameters.toml"
TILE_M = { type = "int", min = 16, max = 256, multiple_of = 16, default = 64, about = "rows of a tile" }
TILE_N = { type = "int", min = 16, max = 256, multiple_of = 16, default = 128, about = "output channels of a tile" }
LOOP = { type = "choice", one_of = ["warp", "cdna"], default = "warp", about = "the portable main loop, or AMD's" }
AHEAD = { type = "int", min = 1, max = 8, default = 1, about = "k-blocks that AMD's loop has in flight" }
MAY_SPLIT = { type = "bool", default = false, about = "a call may split K into `parts`" }
WARPS_M = { type = "int", min = 1, max = 4, default = 2, about = "warps along the rows" }
WARPS_N = { type = "int", min = 1, max = 8, default = 2, about = "warps along the channels" }
BLOCKS_PER_SM = { type = "int", min = 1, max = 4, default = 1, about = "blocks that must fit an SM's registers" }
SHARED_BYTES = { type = "int", min = 4096, max = 232448, default = 65536, about = "shared memory of a block, filled with stages" }

[arguments]
a = "View<const DTYPE>"
b = "View<const DTYPE>"
up = "View<const DTYPE>"
#include "gemm/arguments.toml"
out_is_aligned = "int32"
partials = "View<fp32>"
parts = "int32"
adds_parts = "int32"
*/
#include "gemm/warp/block.cuh"
{{#if epilogue}}
#include "gemm/user_epilogue.cuh"
{{/if}}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) {{#if (eq LOOP "cdna")}}WS_CDNA_KERNEL {{/if}}gemm_warp({{arguments}}) {
  extern __shared__ __align__(1024) uint8 memory[];
  ws::pdl_launch_dependents();
  ws::pdl_wait();
  {{#if epilogue}}
  UserHooks hooks{ {}, { {{epilogue.names}} } };
  {{else}}
  NoHooks hooks;
  {{/if}}
  run_gemm(memory, hooks, {{names}});
}
// clang-format on
