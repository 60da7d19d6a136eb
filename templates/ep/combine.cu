// clang-format off
/* warpsmith
format = 1
kernel = "ep_combine"
about = "fetches each token's rows from the ranks of its experts, and sums them by weight"

[parameters]
RANKS = { type = "int", min = 1, max = 16, about = "ranks of the group" }
TP = { type = "int", min = 1, max = 16, default = 1, about = "consecutive ranks that hold shards of the same experts" }
EXPERTS = { type = "int", min = 1, max = 1024, about = "experts of all ranks" }
TOP_K = { type = "int", min = 1, max = 32, about = "slots of a token" }
HIDDEN = { type = "int", min = 16, max = 1048576, multiple_of = 16, about = "channels of a token" }
DTYPE = { type = "dtype", one_of = ["bf16", "fp16"], default = "bf16", about = "type of tokens that are not FP8" }

[arguments]
scratch = "Symmetric"
status = "View<int64>"
rank = "int32"
signature = "int32"
deadline_ms = "int32"
shares_gpu = "int32"
flagged_words = "int32"
halves = "int32"
masked = "View<int32>"
waited = "View<int64>"
agreed = "View<const int32>"
tokens = "int32"
mail_runs = "Symmetric"
area = "Symmetric"
area_rows = "int32"
rows = "View<const DTYPE>"
expert_pitch = "int32"
capacity = "int32"
runs = "View<const int64>"
places = "View<const int32>"
weights = "View<const fp32>"
narrow_weights = "View<const DTYPE>"
shared = "View<const DTYPE>"
out = "View<uint8>"
out_scale = "View<const fp32>"
*/
#include "ep/combine.cuh"

extern "C" __global__ void __launch_bounds__(1024, 1) ep_combine({{arguments}}) {
  __shared__ ExchangeCall::Roll roll;
  run_combine<false>(roll, {{names}});
}
// clang-format on
