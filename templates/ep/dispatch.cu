// clang-format off
/* warpsmith
format = 1
kernel = "ep_dispatch"
about = "brings each token to the rows of its experts on whichever ranks, as FP8 if asked"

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
max_tokens = "int32"
staged_lengths = "Symmetric"
staged_places = "Symmetric"
staged_messages = "Symmetric"
#include "ep/send_arguments.toml"
#include "ep/receive_arguments.toml"
*/
#include "ep/dispatch.cuh"

extern "C" __global__ void __launch_bounds__(1024, 1) ep_dispatch({{arguments}}) {
  __shared__ SharedStorage storage;
  const auto fetch = [](const Fetcher& fetcher) { fetcher.fetch(LOCAL_EXPERTS, fetcher.staging.call.blocks); };
  run_dispatch<false>(storage, fetch, {{names}});
}
// clang-format on
