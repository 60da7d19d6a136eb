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
  using Piece = Span<4>::Piece;
  Call<NODE_SIZE> call(scratch, status, rank, signature, deadline_ms, shares_gpu, flagged_words);
  const Slices slices = {out.data, out.stride[1], bytes, total};
  const int pieces = slices.pieces();
  if (!call.enter()) return;

  for_each_index(parts * pieces, [&](int index) {
    const int part = index / pieces, at = index % pieces;
    move_for_each_rank<NODE_SIZE>(
        rank,
        [&](int mate) {
          return reinterpret_cast<const Piece*>(held.at[mate] + part * held.pitch)[at];
        },
        [&](int mate, const Piece& piece) { slices[part * NODE_SIZE + mate].write(at, piece); });
  });
  // NCCL may write the boxes again as soon as this kernel ends.
  if (!call.meet()) return;
  call.finish();
}
