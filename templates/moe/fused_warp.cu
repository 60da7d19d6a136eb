// clang-format off
/* warpsmith
format = 1
kernel = "moe_fused_warp"
about = "dispatch, the experts' two GEMMs by mma.sync or MFMA, and combine, in one launch"
shared_bytes = "SHARED_BYTES"

[parameters]
SHARED_BYTES = { type = "int", min = 4096, max = 232448, about = "shared memory of a block, which the parts use in turn" }

[arguments]
progress = "View<int32>"
*/
// The parts bring their own parameters and arguments, and share the headers that come before them.
#include "gemm/hooks.cuh"
#include "include/meeting.cuh"
#include "moe/tile_counters.cuh"

namespace first {
#include "first/gemm/warp/block.cuh"
}
namespace second {
#include "second/gemm/warp/block.cuh"
}
#include "moe/fused.cuh"

extern "C" __global__ void __launch_bounds__(first::THREADS, 1) moe_fused_warp({{arguments}}) {
  extern __shared__ __align__(1024) uint8 memory[];
  run_layer(memory, {{names}});
}
// clang-format on
