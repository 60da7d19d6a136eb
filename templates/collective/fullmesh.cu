// clang-format off
/* warpsmith
format = 1
kernel = "fullmesh"
about = "reduce-scatter or all-reduce through the scratch, with no reads of another rank's memory"

[parameters]
RANKS = { type = "int", min = 1, max = 16, about = "ranks of the group" }
#include "collective/sum_parameters.toml"

[arguments]
#include "include/signal_arguments.toml"
input = "View<const uint8>"
out = "View<uint8>"
bytes = "int32"
gathers = "int32"
staging = "Symmetric"
chunk = "int32"
*/
#include "collective/span.cuh"
#include "collective/sum.cuh"

constexpr int RANKS = {{RANKS}};
using Sum = SumOf<{{DTYPE}}, {{ACCUMULATOR}}, 4>;
// The terms are in this rank's own memory, so the sums of bytes may have the registers.
constexpr int IN_FLIGHT = sizeof({{DTYPE}}) == 1 ? 2 : 8;
// clang-format on

using Vec = Sum::Vec;

// clang-format off
extern "C" __global__ void __launch_bounds__(1024, 1) fullmesh({{arguments}}) {
  // clang-format on
  Call<RANKS> call(scratch, status, rank, signature, deadline_ms, shares_gpu, flagged_words);
  // The slices of an all-reduce share its `bytes`; those of a reduce-scatter have that many each.
  const int64 pitch = input.stride[1];
  const auto slice = [&](const uint8* start, int owner) {
    const int size = gathers ? ws::clamp(bytes - owner * pitch, 0, pitch) : bytes;
    return Span<4>(start + owner * pitch, size);
  };
  // For each sender, a block has a box of `chunk` vectors for terms and another for sums.
  enum Box { TERMS, SUMS };
  const auto box = [&](int owner, Box kind, int sender) {
    return reinterpret_cast<Vec*>(staging.at[owner]) +
           ((block_index() * 2 + kind) * RANKS + sender) * chunk;
  };
  if (!call.enter()) return;

  const int count = slice(input.data, 0).vectors();
  for (int first = block_index() * chunk; first < count; first += block_count() * chunk) {
    const int size = ws::min(chunk, count - first);
    for (int i = thread_index(); i < size; i += thread_count())
      move_for_each_rank<RANKS>(
          rank, [&](int owner) { return slice(input.data, owner).read(first + i); },
          [&](int owner, const Vec& vector) { box(owner, TERMS, rank)[i] = vector; });
    if (!call.sync_ranks()) return;

    for (int i = thread_index(); i < size; i += thread_count()) {
      const auto term_of = [&](int peer) { return box(rank, TERMS, peer)[i]; };
      const Vec sum = add_ranks<Sum, RANKS, IN_FLIGHT>(term_of).result();
      if (gathers) {
#pragma unroll UNROLLED_RANKS < RANKS>
        for (int steps = 0; steps < RANKS; ++steps)
          box(peer_after<RANKS>(rank, steps), SUMS, rank)[i] = sum;
      } else {
        Span<4>(out.data, bytes).write(first + i, sum);
      }
    }
    // This barrier also frees the boxes of terms for the next round.
    const bool is_last = first + block_count() * chunk >= count;
    if ((gathers || !is_last) && !call.sync_ranks()) return;

    for (int i = thread_index(); gathers && i < size; i += thread_count())
      move_for_each_rank<RANKS>(
          rank, [&](int owner) { return box(rank, SUMS, owner)[i]; },
          [&](int owner, const Vec& vector) { slice(out.data, owner).write(first + i, vector); });
  }
  call.finish();
}
