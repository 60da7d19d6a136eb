// clang-format off
/* warpsmith
format = 1
kernel = "nodes_spread"
about = "gives each rank of a node the slices that all of them hold"

[parameters]
NODE_SIZE = { type = "int", min = 1, max = 16, about = "ranks of a node" }

[arguments]
#include "include/signal_arguments.toml"
out = "View<uint8>"
bytes = "int32"
total = "int32"
parts = "int32"
held = "Symmetric"
*/
#include "nodes/slices.cuh"

constexpr int NODE_SIZE = {{NODE_SIZE}};

extern "C" __global__ void __launch_bounds__(1024, 1) nodes_spread({{arguments}}) {
  // clang-format on
  using Vec = Span<4>::Vec;
  Call<NODE_SIZE> call(scratch, status, rank, signature, deadline_ms, flagged_words);
  const Slices slices = {out.data, out.stride[1], bytes, total};
  const int vectors = slices.vectors();
  if (!call.enter()) return;

  for_each_index(parts * vectors, [&](int index) {
    const int part = index / vectors, at = index % vectors;
    move_for_each_rank<NODE_SIZE>(
        rank,
        [&](int peer) {
          return reinterpret_cast<const Vec*>(held.at[peer] + part * held.pitch)[at];
        },
        [&](int peer, const Vec& vector) { slices[part * NODE_SIZE + peer].write(at, vector); });
  });
  // NCCL may write the boxes again as soon as this kernel ends.
  if (!call.sync_ranks()) return;
  call.finish();
}
