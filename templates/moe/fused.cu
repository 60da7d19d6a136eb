// clang-format off
/* warpsmith
format = 1
kernel = "moe_fused"
about = "dispatch, the experts' two GEMMs by WGMMA or tcgen05, and combine, in one launch"
targets = ["sm_90a", "sm_100a", "sm_103"]
shared_bytes = "SHARED_BYTES"

[parameters]
SHARED_BYTES = { type = "int", min = 4096, max = 232448, about = "shared memory of a block, which the parts use in turn" }

[arguments]
progress = "View<int32>"
*/
// The parts bring their own parameters and arguments, and share the headers that come before them.
#include "gemm/hooks.cuh"
#include "include/meeting.cuh"
#include "include/tma.cuh"
#include "moe/tile_counters.cuh"

namespace first {
#include "first/gemm/tma/block.cuh"
}
namespace second {
#include "second/gemm/tma/block.cuh"
}
#include "moe/fused.cuh"

extern "C" __global__ void __launch_bounds__(first::THREADS, 1) moe_fused({{arguments}}) {
  extern __shared__ __align__(1024) uint8 memory[];
  run_layer(memory, {{names}});
}
// clang-format on
