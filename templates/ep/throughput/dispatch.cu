// clang-format off
/* warpsmith
format = 1
kernel = "throughput_dispatch"
about = "brings each token once to each rank of the node that has one of its experts"

[parameters]
#include "ep/throughput/parameters.toml"

[arguments]
#include "include/signal_arguments.toml"
#include "ep/throughput/rounds_arguments.toml"
#include "ep/throughput/tokens_arguments.toml"
out = "View<uint8>"
out_scales = "View<int32>"
out_ids = "View<int32>"
ids_are_wide = "int32"
out_weights = "View<int32>"
index = "View<int32>"
*/
#include "ep/throughput/tokens.cuh"
// clang-format on

// What a rank is told of a slot. A token that is not for it has a negative `rank_position`, and a
// slot that is not has a negative `expert`.
struct alignas(16) Slot {
  int expert, rank_position, expert_position, weight;
};

// A rank leaves its tokens in its own box, from which the others fetch them. Their slots it sends,
// so that a rank knows what to fetch without a trip.
// clang-format off
extern "C" __global__ void __launch_bounds__(1024, 1) throughput_dispatch({{arguments}}) {
  // clang-format on
  __shared__ int targets[MAX_SLOTS];
  Call<NODE_SIZE> call(scratch, status, rank, signature_with(signature, words), deadline_ms,
                       flagged_words);
  const int ranks = nodes * NODE_SIZE, first_rank = node * NODE_SIZE;
  const Rounds rounds({words.data, ranks, local_experts}, nodes, start, span, most_step);
  if (!call.enter() || !rounds.fit(call, first_rank, bound, capacity, is_expanded)) return;
  const int step = rounds.step, width = is_expanded ? top_k : 1, chunks = ceil_div(vectors, CHUNK);
  const auto message_at = [&](int peer, Round round, int token) {
    return staging.at[peer] + (block_index() * 2 + round.turn) * staging.pitch +
           token * message_bytes;
  };
  // By sender, token and slot.
  const auto slots_at = [&](int peer, Round round) {
    return reinterpret_cast<Slot*>(message_at(peer, round, step));
  };
  const auto write_slot = [&](int row, int slot, int expert, int weight) {
    if (out_ids.data) out_ids(row, slot) = expert;
    if (out_ids.data && ids_are_wide) (&out_ids(row, slot))[1] = expert >> 31;
    if (out_weights.data) out_weights(row, slot) = weight;
  };

  const auto send_slot = [&](Round round, int peer, int token, int slot) {
    const int32* const place = places.row(round.origin, round.first - start + token);
    const uint32 first_expert = first_rank * local_experts;
    Slot told = {-1, -1, place[EXPERT_POSITION * top_k + slot], 0};
    int holders = 0;
#pragma unroll 4
    for (int other = 0; other < top_k; ++other) {
      const uint32 expert = place[EXPERT * top_k + other] - first_expert;
      const uint32 holder = expert / local_experts, position = place[RANK_POSITION * top_k + other];
      if (holder < NODE_SIZE) holders |= 1 << holder;
      if (holder == peer) told.rank_position = position;
      if (holder == peer && other == slot) told.expert = expert - peer * local_experts;
    }
    if (weights.data && told.expert >= 0)
      told.weight = weights(round.origin, round.first - start + token, slot);
    slots_at(peer, round)[(rank * step + token) * top_k + slot] = told;
    if (peer == 0 && slot == 0) index(ranks + round.origin, round.first + token, 0) = holders;
  };

  // Gives the row, if the slot has one. Unless they are expanded, all slots have their token's.
  const auto take_slot = [&](int sender, int slot, const Slot& told) {
    if (is_expanded ? told.expert < 0 || told.expert >= local_experts : told.rank_position < 0)
      return -1;
    const uint32 row = is_expanded ? rounds.table.start(sender, told.expert) + told.expert_position
                       : sender == 0 ? told.rank_position
                                     : rounds.table.rank_end(sender - 1) + told.rank_position;
    if (row >= capacity) return -1;
    write_slot(row, is_expanded ? 0 : slot, told.expert, told.weight);
    return static_cast<int>(row);
  };

  for (Round round = rounds.first(); round.first < rounds.end; round = rounds.after(round)) {
    const int own = ws::min(rounds.tokens_of(rank, round), start + held - round.first);
    // The last threads have the fewest chunks to copy.
#pragma unroll 1
    for (int i = thread_count() - 1 - thread_index(); i < own * NODE_SIZE * top_k;
         i += thread_count())
      send_slot(round, i / top_k % NODE_SIZE, i / top_k / NODE_SIZE, i % top_k);
    for_each_part(ws::max(own, 0), chunks, [&](int token, int chunk) {
      write_message(message_at(rank, round, token), x, x_scales, round.origin,
                    round.first - start + token, chunk, vectors, scale_words);
    });
    if (!call.sync_ranks()) return;

#pragma unroll 1
    for (int i = thread_index(); i < NODE_SIZE * step * top_k; i += thread_count()) {
      const int pair = i / top_k, slot = i % top_k, peer = pair / step, token = pair % step;
      const int sender = round.origin * NODE_SIZE + peer;
      const Slot told = slots_at(rank, round)[i];
      const bool exists = token < rounds.tokens_of(peer, round);
      const int row = exists ? take_slot(sender, slot, told) : -1;
      if (slot >= width) continue;
      targets[(token * NODE_SIZE + peer) * width + slot] = row;
      if (exists) index(sender, round.first + token, slot) = row;
    }
    sync_block();

    for_each_part(NODE_SIZE * step, chunks, [&](int pair, int chunk) {
      const int token = pair / NODE_SIZE, peer = (pair + rank) % NODE_SIZE, lane = lane_index();
      const int row = lane < width ? targets[(token * NODE_SIZE + peer) * width + lane] : -1;
      const uint32 slots = ws::ballot(row >= 0);
      if (slots == 0) return;
      const uint8* const message = message_at(peer, round, token);
      const Chunk values(message, chunk, vectors);
#pragma unroll 1
      for (int word = chunk * WARP_SIZE + lane; word - lane < scale_words;
           word += chunks * WARP_SIZE) {
        const int scale =
            reinterpret_cast<const int*>(message)[4 * vectors + ws::min(word, scale_words - 1)];
        for_each_lane(slots, row, [&](int row) {
          if (word < scale_words) out_scales(row, word) = scale;
        });
      }
      for_each_lane(slots, row, [&](int row) { values.write_to(out.row(row)); });
    });
  }

  // Rows that nobody has sent name no expert.
  const int unused = is_expanded || start > 0 ? 0 : capacity - ws::max(rounds.table.rows(false), 0);
#pragma unroll 1
  for (int i = block_index() * thread_count() + thread_index(); i < unused * top_k;
       i += block_count() * thread_count())
    write_slot(capacity - 1 - i / top_k, i % top_k, -1, 0);
  call.finish();
}
