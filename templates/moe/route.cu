// clang-format off
/* warpsmith
format = 1
kernel = "route"
about = "chooses each token's experts and their weights from the gate's logits"

[parameters]
EXPERTS = { type = "int", min = 1, max = 1024, about = "experts to choose from" }
TOP_K = { type = "int", min = 1, max = 32, about = "experts for each token" }
DTYPE = { type = "dtype", one_of = ["fp32", "bf16", "fp16"], default = "fp32", about = "type of the logits" }
SCORING = { type = "choice", one_of = ["softmax", "top_k_softmax", "sigmoid", "sqrt_softplus"], default = "softmax", about = "how logits become scores" }
BIASED = { type = "bool", default = false, about = "a bias is added to the scores, for choosing only" }
GROUPS = { type = "int", min = 1, max = 32, default = 1, about = "groups of consecutive experts" }
TOP_GROUPS = { type = "int", min = 1, max = 32, default = 1, about = "groups that a token may use" }

[arguments]
logits = "View<const DTYPE>"
bias = "View<const uint8>"
bias_type = "int32"
ids = "View<int32>"
weights = "View<fp32>"
tokens = "int32"
renormalize = "int32"
scale = "fp32"
expert_scales = "View<const uint8>"
expert_scale_type = "int32"
table = "View<const int32>"
table_rows = "int32"
token_ids = "View<const int32>"
token_ids_are_wide = "int32"
*/
#include "moe/route.cuh"

constexpr int WARPS = 4;

extern "C" __global__ void __launch_bounds__(WARPS * WARP_SIZE) route({{arguments}}) {
  __shared__ RouteScratch scratch[WARPS];
  const int warp = thread_index() / WARP_SIZE;
  ws::pdl_launch_dependents();
  ws::pdl_wait();
  for (int token = block_index() * WARPS + warp; token < tokens; token += block_count() * WARPS)
    route_token(token, scratch[warp], {{names}});
}
// clang-format on
