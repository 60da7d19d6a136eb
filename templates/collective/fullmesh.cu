// clang-format off
/* warpsmith
format = 1
kernel = "fullmesh"
about = "reduce-scatter or all-reduce through the scratch, in rounds that the cache can hold"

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
constexpr int IN_FLIGHT = sizeof({{DTYPE}}) == 1 ? 2 : VECTORS_IN_FLIGHT;
// clang-format on

using Vec = Sum::Vec;

// Chooses word by word, or AMD's compiler would put `other` in memory to choose between addresses.
WS_INLINE Vec load_or(bool exists, const Vec* at, const Vec& other) {
  Vec vector = load<4>(at->at);
#pragma unroll
  for (int i = 0; i < 4; ++i) vector.at[i] = exists ? vector.at[i] : other.at[i];
  return vector;
}

// clang-format off
extern "C" __global__ void __launch_bounds__(1024, 1) fullmesh({{arguments}}) {
  // clang-format on
  Call<RANKS> call(scratch, status, rank, signature, deadline_ms, flagged_words);
  // The slices of an all-reduce share its `bytes`; those of a reduce-scatter have that many each.
  const int64 pitch = input.stride[1];
  const auto slice = [&](const uint8* start, int owner) {
    const int size = gathers ? ws::clamp(bytes - owner * pitch, 0, pitch) : bytes;
    return Span<4>(start + owner * pitch, size);
  };
  // A block has two sets of boxes, which rounds use in turn, with `chunk` vectors for each sender's
  // terms. An owner sends itself none, and keeps its sums in that box.
  const auto box = [&](int owner, int turn, int sender) {
    return reinterpret_cast<Vec*>(staging.at[owner]) +
           ((block_index() * 2 + turn) * RANKS + sender) * chunk;
  };
  if (!call.enter()) return;

  // One barrier serves a round's terms and the sums of the round before.
  const int count = slice(input.data, 0).vectors(), step = block_count() * chunk;
  const int end = gathers ? count + step : count;
  for (int first = block_index() * chunk, turn = 0; first < end; first += step, turn ^= 1) {
    const int size = ws::min(chunk, count - first);
    for (int i = thread_index(); i < size; i += thread_count())
      move_for_each_rank<RANKS, 1>(
          rank, [&](int owner) { return slice(input.data, owner).read(first + i); },
          [&](int owner, const Vec& vector) { box(owner, turn, rank)[i] = vector; });
    if (!call.sync_ranks()) return;

    for (int i = thread_index(); i < size; i += thread_count()) {
      const Vec own = slice(input.data, rank).read(first + i);
      const auto term_of = [&](int peer) {
        return load_or(peer != rank, box(rank, turn, peer) + i, own);
      };
      const Vec sum = add_ranks<Sum, RANKS, IN_FLIGHT>(term_of).result();
      if (gathers) store(box(rank, turn, rank)[i].at, sum);
      slice(out.data, gathers ? rank : 0).write(first + i, sum);
    }

    const int before = first - step, summed = before < 0 ? 0 : ws::min(chunk, count - before);
    for (int i = thread_index(); gathers && i < summed; i += thread_count())
      move_for_each_rank<RANKS, 1>(
          rank, [&](int owner) { return box(owner, turn ^ 1, owner)[i]; },
          [&](int owner, const Vec& vector) { slice(out.data, owner).write(before + i, vector); });
  }
  call.finish();
}
