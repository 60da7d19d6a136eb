// clang-format off
/* warpsmith
format = 1
kernel = "nodes_reduce"
about = "sums each slice over a node, into the outbox of the rank that takes it to other nodes"

[parameters]
NODE_SIZE = { type = "int", min = 1, max = 16, about = "ranks of a node" }
DTYPE = { type = "dtype", one_of = ["bf16", "fp16", "fp32", "int32", "uint8", "e4m3fn", "e4m3fnuz", "e4m3b15"], default = "bf16", about = "type of the elements" }
ACCUMULATOR = { type = "dtype", default = "fp32", about = "what a running sum of floats is rounded to" }

[arguments]
scratch = "Symmetric"
status = "View<int64>"
rank = "int32"
signature = "int32"
deadline_ms = "int32"
shares_gpu = "int32"
flagged_words = "int32"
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
  Call<NODE_SIZE> call(scratch, status, rank, signature, deadline_ms, shares_gpu, flagged_words);
  const Slices slices = {input.data, input.stride[1], bytes, total};
  const int pieces = slices.pieces(), count = parts * pieces;
  const auto box = [&](int holder, int sender) {
    return reinterpret_cast<Sum::Piece*>(staging.at[holder]) + sender * count;
  };
  if (!call.enter()) return;

  for_each_index(count, [&](int index) {
    const int first = index / pieces * NODE_SIZE;
    move_for_each_rank<NODE_SIZE>(
        rank, [&](int owner) { return slices[first + owner].read(index % pieces); },
        [&](int owner, const Sum::Piece& piece) { box(owner, rank)[index] = piece; });
  });
  if (!call.meet()) return;

  for_each_index(count, [&](int index) {
    const Sum sum = add_ranks<Sum, NODE_SIZE>([&](int mate) { return box(rank, mate)[index]; });
    reinterpret_cast<Sum::Partial*>(outbox.row(index / pieces))[index % pieces] = sum.partial();
  });
  call.finish();
}
