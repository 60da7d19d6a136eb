// clang-format off
/* warpsmith
format = 1
kernel = "ep_combine"
about = "fetches each token's rows from the ranks of its experts, and sums them by weight"

[parameters]
RANKS = { type = "int", min = 1, max = 16, about = "ranks of the group" }
#include "ep/parameters.toml"

[arguments]
#include "include/signal_arguments.toml"
halves = "int32"
masked = "View<int32>"
waited = "View<int64>"
agreed = "View<const int32>"
tokens = "int32"
#include "ep/rows_arguments.toml"
places = "View<const int32>"
weights = "View<const fp32>"
narrow_weights = "View<const DTYPE>"
shared = "View<const DTYPE>"
out = "View<uint8>"
out_scale = "View<const fp32>"
*/
#include "ep/combine.cuh"

extern "C" __global__ void __launch_bounds__(1024, 1) ep_combine({{arguments}}) {
  __shared__ Verdict verdict;
  run_combine<false>(verdict, {{names}});
}
// clang-format on
