// clang-format off
/* warpsmith
format = 1
kernel = "barrier"
about = "waits until every rank has come"

[parameters]
RANKS = { type = "int", min = 1, max = 16, about = "ranks of the group" }

[arguments]
#include "include/signal_arguments.toml"
*/
#include "include/signal.cuh"

constexpr int RANKS = {{RANKS}};
// clang-format on

// clang-format off
extern "C" __global__ void __launch_bounds__(1024, 1) barrier({{arguments}}) {
  // clang-format on
  Call<RANKS> call(scratch, status, rank, signature, deadline_ms, flagged_words);
  if (!call.enter()) return;
  call.finish();
}
