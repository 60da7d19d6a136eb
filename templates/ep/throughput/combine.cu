// clang-format off
/* warpsmith
format = 1
kernel = "throughput_combine"
about = "sends each row back within the node, where the rows of a token are added"

[parameters]
#include "ep/throughput/parameters.toml"
DTYPE = { type = "dtype", one_of = ["bf16", "fp16"], default = "bf16", about = "type of the rows" }

[arguments]
#include "include/signal_arguments.toml"
#include "ep/throughput/rounds_arguments.toml"
rows = "View<const DTYPE>"
weights = "View<const fp32>"
index = "View<const int32>"
#include "ep/throughput/sums_arguments.toml"
*/
#include "ep/throughput/sums.cuh"
// clang-format on

// A chunk of the sum of the rows that the `slots` have in `row`.
WS_INLINE void send_sum(uint8* message, const View<const Element>& rows, uint32 slots, int row,
                        int chunk, int vectors) {
  constexpr int AT_ONCE = 2;
#pragma unroll 1
  for (int half = 0; half < DEPTH; half += AT_ONCE) {
    const int first = chunk * CHUNK + half * WARP_SIZE + lane_index();
    float sums[AT_ONCE][WIDTH] = {};
    for_each_lane(slots, row, [&](int row) {
      const Vec* const terms = reinterpret_cast<const Vec*>(rows.row(row));
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i)
        add(sums[i], terms[ws::min(first + i * WARP_SIZE, vectors - 1)]);
    });
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i)
      if (first + i * WARP_SIZE < vectors)
        store(reinterpret_cast<Element*>(message) + (first + i * WARP_SIZE) * WIDTH,
              narrow<Element>(sums[i]));
  }
}

// Rows go straight from the caller's tensor to a box on their token's rank. Those that are there
// already need no box, unless they must first be added.
// clang-format off
extern "C" __global__ void __launch_bounds__(1024, 1) throughput_combine({{arguments}}) {
  // clang-format on
  __shared__ int sources[2][MAX_SLOTS];
  Call<NODE_SIZE> call(scratch, status, rank, signature_with(signature, words), deadline_ms,
                       flagged_words);
  const int ranks = nodes * NODE_SIZE;
  const Rounds rounds({words.data, ranks, local_experts}, nodes, start, span, most_step);
  const int step = rounds.step, width = is_expanded ? top_k : 1, lane = lane_index();
  const Sums sums = {out, out_weights, first_bias, second_bias, vectors, top_k};
  const auto message_at = [&](int peer, Round round, int token, int holder) {
    return staging.at[peer] + (block_index() * 2 + round.turn) * staging.pitch +
           (token * NODE_SIZE + holder) * message_bytes;
  };
  // A round ahead, in the threads that have the fewest chunks to copy.
  const auto look_up = [&](Round round) {
#pragma unroll 1
    for (int i = thread_count() - 1 - thread_index(); i < step * NODE_SIZE * width;
         i += thread_count()) {
      const int pair = i / width, peer = pair % NODE_SIZE, token = pair / NODE_SIZE;
      const bool exists = token < rounds.tokens_of(peer, round) && round.first + token < bound;
      const int row =
          exists ? index(round.origin * NODE_SIZE + peer, round.first + token, i % width) : -1;
      sources[round.turn][i] = row < capacity ? row : -1;
    }
  };
  look_up(rounds.first());
  if (!call.enter() || !rounds.fit(call, node * NODE_SIZE, bound, capacity, is_expanded)) return;

  for (Round round = rounds.first(); round.first < rounds.end; round = rounds.after(round)) {
    look_up(rounds.after(round));
    const int own = ws::min(rounds.tokens_of(rank, round), start + held - round.first);
    for_each_part(NODE_SIZE * step, ceil_div(vectors, CHUNK), [&](int pair, int chunk) {
      const int token = pair / NODE_SIZE, peer = (pair + rank) % NODE_SIZE;
      const int row =
          lane < width ? sources[round.turn][(token * NODE_SIZE + peer) * width + lane] : -1;
      const uint32 slots = ws::ballot(row >= 0);
      if (slots == 0) return;
      uint8* const message = message_at(peer, round, token, rank);
      const int first_row = ws::shuffle(row, first_lane_of(slots));
      if (weights.data && chunk == 0 && lane < top_k)
        reinterpret_cast<float*>(message)[4 * vectors + lane] = !is_expanded
                                                                    ? weights(first_row, lane)
                                                                : row >= 0 ? weights(row, 0)
                                                                           : 0.0f;
      if (peer == rank && !is_expanded) return;
      if (ws::popcount(slots) == 1)
        Chunk(rows.row(first_row), chunk, vectors, true).write_to(message);
      else
        send_sum(message, rows, slots, row, chunk, vectors);
    });
    const int holders = lane < own ? index(ranks + round.origin, round.first + lane, 0) : 0;
    const int own_row =
        lane < own && !is_expanded ? sources[round.turn][lane * NODE_SIZE + rank] : -1;
    if (!call.sync_ranks()) return;

    for_each_part(ws::max(own, 0), sums.parts(), [&](int token, int part) {
      const int row = ws::shuffle(own_row, token);
      const Messages messages = {
          message_at(rank, round, token, 0),   message_bytes,        NODE_SIZE,
          ws::shuffle<uint32>(holders, token), row >= 0 ? rank : -1, rows.row(row)};
      sums.write<ws::min(NODE_SIZE, 6)>(round.origin, round.first - start + token, part, messages);
      messages.discard(part, vectors);
    });
  }
  call.finish();
}
