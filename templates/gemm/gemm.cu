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
B_SCALES = { type = "choice", one_of = ["none", "tensor", "row", "block", "mxfp4"], default = "none", about = "what one scale of b covers; a block is 128x128, and mxfp4 means packed weights" }
OUT_SCALES = { type = "choice", one_of = ["block", "tensor"], default = "block", about = "an FP8 result gets a scale per 128 channels, or is divided by a given one" }
GROUPING = { type = "choice", one_of = ["dense", "ends", "row_ids", "masked"], default = "dense", about = "how rows are assigned to matrices of b" }
GATED = { type = "bool", default = false, about = "out joins a b^T and a up^T by ACTIVATION" }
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
a_scales = "View<const fp32>"
b_scales = "View<const fp32>"
up_scales = "View<const fp32>"
out_scales = "View<fp32>"
b_bias = "View<const fp32>"
up_bias = "View<const fp32>"
alpha = "fp32"
limit = "fp32"
groups = "View<const int32>"
group_count = "int32"
m = "int32"
a_scales_are_mapped = "int32"
out_is_aligned = "int32"
*/
// clang-format on
#include "gemm/problem.cuh"

// clang-format off
constexpr bool SWAPPED = {{SWAPPED}};
constexpr Pair PAIR = Pair::{{PAIR}};
constexpr int SPLIT_K = {{SPLIT_K}};
constexpr int STORE_PASSES = {{STORE_PASSES}};

#include "gemm/{{target}}/math.cuh"
// clang-format on
#include "gemm/scheduler.cuh"
#include "gemm/tma/loader.cuh"

// A loader warp: walks this block's tiles and feeds their stages to the math warps.
template <class Loader>
WS_INLINE void load_tiles(Shared& shared, Scheduler scheduler, const Loader& loader) {
  Ring ring;
  for (Tile tile; scheduler.next(tile);) {
    loader.load(shared, ring, tile);
    if constexpr (SPLIT_K > 1) stay_out_of_exchange();
  }
  loader.announce_end(shared, ring);
}

// clang-format off
extern "C" __global__ void __launch_bounds__(THREADS, 1) gemm({{arguments}}) {
  // clang-format on
  extern __shared__ __align__(1024) uint8 memory[];
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = from_lane(thread_index() / WARP_SIZE, 0);
  const OperandLoader operands{a, b, up};
  const ScaleLoader scales{a_scales_map, a_scales, b_scales, up_scales, a_scales_are_mapped != 0};

  if (warp == MATH_WARPS) operands.prefetch_maps();
  if (warp == MATH_WARPS + 1) scales.prefetch_maps();
  if (warp == 0) {
    shared.init_barriers();
    sync_warp();
    prepare_math(shared);
  }
  sync_after_setup();
  admit_next_kernel();

  if (warp >= MATH_WARPS) {
    if constexpr (TRADES_REGISTERS) lower_registers_to<LOADER_REGISTERS>();
    if (HAS_ISSUING_WARP && warp == MATH_WARPS + LOADER_WARPS) issue_products(shared);
    if (warp >= MATH_WARPS + LOADER_WARPS) return;
    await_previous_kernel();
    const Scheduler scheduler{groups, group_count, m};
    if (LOADS_SCALES && warp > MATH_WARPS)
      load_tiles(shared, scheduler, scales);
    else
      load_tiles(shared, scheduler, operands);
  } else {
    if constexpr (TRADES_REGISTERS) raise_registers_to<MATH_REGISTERS>();
    await_previous_kernel();
    compute_tiles(
        shared, Epilogue{a_scales, b_scales, up_scales, out_scales, b_bias, up_bias, alpha, limit},
        Store{out_map, out, out_is_aligned != 0});
  }

  // The other block of a pair may still be signalling this one's barriers.
  if constexpr (PAIR != Pair::none) {
    cluster_arrive();
    cluster_wait();
  }
}
