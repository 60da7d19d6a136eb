// clang-format off
/* warpsmith
format = 1
kernel = "throughput_share"
about = "one block tells each rank of the node what it will be sent, and lays out this rank's rows"

[parameters]
#include "ep/throughput/parameters.toml"

[arguments]
#include "include/signal_arguments.toml"
node = "int32"
nodes = "int32"
local_experts = "int32"
alignment = "int32"
counts = "View<const int32>"
notices = "Symmetric"
words = "View<int32>"
*/
#include "ep/throughput/layout.cuh"
// clang-format on

// A notice is a sender's tokens, its rows for this rank, and its slots for each expert here.
enum Notice { TOKENS, ROWS, SLOTS };

// For one warp: calls `write(index, sum)` with the sum of `term` through each index.
template <class Term, class Write>
WS_INLINE void scan(int count, Term term, Write write) {
  int before = 0;
#pragma unroll 1
  for (int index = lane_index(); index - lane_index() < count; index += WARP_SIZE) {
    const int through = before + ws::inclusive_scan(index < count ? term(index) : 0);
    if (index < count) write(index, through);
    before = ws::shuffle(through, WARP_SIZE - 1);
  }
}

// `counts` has a row from each node, as count.cu has written it on the rank with this one's place.
// clang-format off
extern "C" __global__ void __launch_bounds__(1024, 1) throughput_share({{arguments}}) {
  // clang-format on
  __shared__ int starts[1024];
  Call<NODE_SIZE> call(scratch, status, rank, signature, deadline_ms, flagged_words);
  const int ranks = nodes * NODE_SIZE, size = SLOTS + local_experts;
  const auto notice = [&](int peer, int sender) {
    return reinterpret_cast<int*>(notices.at[peer] + call.epoch() % 2 * notices.pitch) +
           sender * size;
  };
  for (int i = thread_index(); i < ranks * size; i += thread_count()) {
    const int word = i % size, peer = i / size % NODE_SIZE, origin = i / size / NODE_SIZE;
    const int owner = node * NODE_SIZE + peer;
    notice(peer, origin * NODE_SIZE + rank)[word] =
        counts(origin, word == TOKENS ? 0
                       : word == ROWS ? 1 + owner
                                      : 1 + ranks + owner * local_experts + word - SLOTS);
  }
  await_own_writes();
  sync_block();
  if (!call.enter()) return;

  const Table<int> table = {words.data, ranks, local_experts};
  const int warp = ws::shuffle(thread_index() / WARP_SIZE, 0), warps = thread_count() / WARP_SIZE;
  const auto scan_senders = [&](int word, auto write) {
    scan(ranks, [&](int sender) { return notice(rank, sender)[word]; }, write);
  };
  for (int expert = warp; expert < local_experts; expert += warps)
    scan_senders(SLOTS + expert, [&](int sender, int slots) {
      if (sender == ranks - 1) starts[expert] = slots;
    });
  sync_block();
  if (warp == 0) {
    const auto aligned = [&](int expert) {
      return ceil_div(starts[expert], alignment) * alignment;
    };
    scan(local_experts, aligned, [&](int expert, int through) {
      const int count = starts[expert];
      starts[expert] = through - aligned(expert);
      table.count(expert) = count;
      table.end(expert) = starts[expert] + count;
    });
  } else if (warp == 1) {
    int most = 0;
    scan_senders(ROWS, [&](int sender, int rows) {
      table.rank_end(sender) = rows;
      most = ws::max(most, table.tokens(sender) = notice(rank, sender)[TOKENS]);
    });
    most = warp_max(most);
    if (lane_index() == 0) table.most_tokens() = most, table.stamp() = call.epoch();
  }
  sync_block();
  for (int expert = warp; expert < local_experts; expert += warps)
    scan_senders(SLOTS + expert, [&](int sender, int slots) {
      table.start(sender, expert) = starts[expert] + slots - notice(rank, sender)[SLOTS + expert];
    });
  call.finish();
}
