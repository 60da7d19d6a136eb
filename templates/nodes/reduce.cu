// clang-format off
/* warpsmith
format = 1
kernel = "nodes_reduce"
about = "sums each slice over a node, into the outbox of the rank that takes it to other nodes"

[parameters]
NODE_SIZE = { type = "int", min = 1, max = 16, about = "ranks of a node" }
#include "collective/sum_parameters.toml"

[arguments]
#include "include/signal_arguments.toml"
input = "View<const uint8>"
bytes = "int32"
total = "int32"
parts = "int32"
staging = "Symmetric"
outbox = "View<uint8>"
*/
#include "collective/sum.cuh"
#include "nodes/slices.cuh"

constexpr int NODE_SIZE = {{NODE_SIZE}};
using Sum = SumOf<{{DTYPE}}, {{ACCUMULATOR}}, 4>;

extern "C" __global__ void __launch_bounds__(1024, 1) nodes_reduce({{arguments}}) {
  // clang-format on
  Call<NODE_SIZE> call(scratch, status, rank, signature, deadline_ms, flagged_words);
  const Slices slices = {input.data, input.stride[1], bytes, total};
  const int vectors = slices.vectors(), count = parts * vectors;
  const auto box = [&](int owner, int sender) {
    return reinterpret_cast<Sum::Vec*>(staging.at[owner]) + sender * count;
  };
  if (!call.enter()) return;

  for_each_index(count, [&](int index) {
    const int first = index / vectors * NODE_SIZE;
    move_for_each_rank<NODE_SIZE>(
        rank, [&](int owner) { return slices[first + owner].read(index % vectors); },
        [&](int owner, const Sum::Vec& vector) { box(owner, rank)[index] = vector; });
  });
  if (!call.sync_ranks()) return;

  for_each_index(count, [&](int index) {
    const Sum sum = add_ranks<Sum, NODE_SIZE>([&](int peer) { return box(rank, peer)[index]; });
    reinterpret_cast<Sum::Partial*>(outbox.row(index / vectors))[index % vectors] = sum.partial();
  });
  call.finish();
}
