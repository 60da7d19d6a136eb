// clang-format off
/* warpsmith
format = 1
kernel = "all_gather"
about = "gives every rank the bytes of all"

[parameters]
RANKS = { type = "int", min = 1, max = 16, about = "ranks of the group" }

[arguments]
#include "include/signal_arguments.toml"
input = "View<const uint8>"
out = "View<uint8>"
bytes = "int32"
gathered = "Symmetric"
chunk = "int32"
*/
#include "collective/span.cuh"

constexpr int RANKS = {{RANKS}};
// clang-format on

using Vec = Span<4>::Vec;

// clang-format off
extern "C" __global__ void __launch_bounds__(1024, 1) all_gather({{arguments}}) {
  // clang-format on
  Call<RANKS> call(scratch, status, rank, signature, deadline_ms, flagged_words);
  const Span<4> from(input.data, bytes);
  if (!call.enter()) return;

  if (!out.data) {
    // The result is symmetric, so each rank writes its row in every copy.
    const int first_step = input.data == gathered.at[rank] + rank * gathered.pitch;
    for_each_index(from.vectors(), [&](int index) {
      const Vec vector = from.read(index);
#pragma unroll UNROLLED_RANKS < RANKS>
      for (int steps = 0; steps < RANKS; ++steps) {
        uint8* row = gathered.at[peer_after<RANKS>(rank, steps)] + rank * gathered.pitch;
        if (steps >= first_step) Span<4>(row, bytes).write(index, vector);
      }
    });
    if (!call.sync_ranks()) return;
  }

  // Otherwise ranks fetch from each other's scratch, where a block fills two boxes in turn.
  const int count = out.data ? from.vectors() : 0;
  for (int first = block_index() * chunk, turn = 0; first < count;
       first += block_count() * chunk, turn ^= 1) {
    const int size = ws::min(chunk, count - first);
    const auto box = [&](int owner) {
      return reinterpret_cast<Vec*>(gathered.at[owner]) + (block_index() * 2 + turn) * chunk;
    };
    for (int i = thread_index(); i < size; i += thread_count()) box(rank)[i] = from.read(first + i);
    if (!call.sync_ranks()) return;
    for (int i = thread_index(); i < size; i += thread_count())
      move_for_each_rank<RANKS>(
          rank, [&](int sender) { return box(sender)[i]; },
          [&](int sender, const Vec& vector) {
            if (out.row(sender) != input.data)
              Span<4>(out.row(sender), bytes).write(first + i, vector);
          });
  }
  call.finish();
}
