// clang-format off
/* warpsmith
format = 1
kernel = "ep_pack"
about = "fills each node's node buffer with the tokens that have an expert there"

[parameters]
#include "ep/nodes/parameters.toml"

[arguments]
#include "include/signal_arguments.toml"
tokens = "int32"
places = "View<const int32>"
weights = "View<const fp32>"
narrow_weights = "View<const DTYPE>"
lengths = "View<const int32>"
messages = "View<const uint8>"
message_bytes = "int32"
outbox = "View<uint8>"
capacity = "int32"
entries = "View<int32>"
parts = "int32"
*/
#include "ep/nodes/buffer.cuh"
// clang-format on

constexpr int THREADS = 256;
constexpr int WARPS = THREADS / WARP_SIZE;

WS_INLINE bool goes_to(int node, View<const int32> places, int token) {
  bool goes = false;
#pragma unroll
  for (int slot = 0; slot < TOP_K; ++slot) {
    const int owner = first_owner_of(places(token, slot));
    goes |= owner < (node + 1) * NODE_SIZE && owner + TP > node * NODE_SIZE;
  }
  return goes;
}

// How many of the block's earlier threads are `chosen`, and how many of all.
WS_INLINE Vector<int, 2> count_chosen(bool chosen) {
  __shared__ int by_warp[WARPS];
  const int warp = thread_index() / WARP_SIZE, through = ws::inclusive_scan(chosen);
  if (lane_index() == WARP_SIZE - 1) by_warp[warp] = through;
  sync_block();
  int before = through - chosen, all = 0;
#pragma unroll
  for (int other = 0; other < WARPS; ++other) {
    before += other < warp ? by_warp[other] : 0;
    all += by_warp[other];
  }
  return {before, all};
}

// Each of a node buffer's `parts` works out all entries for itself, and copies its share of the
// messages.
// clang-format off
extern "C" __global__ void __launch_bounds__(THREADS) ep_pack({{arguments}}) {
  // clang-format on
  __shared__ int chosen_tokens[THREADS];
  ws::pdl_launch_dependents();
  const NodeCall call(scratch, status, rank, signature, deadline_ms, flagged_words);
  const int vectors = message_bytes / sizeof(Vec), chunks = ceil_div(vectors, CHUNK);
#pragma unroll 1
  for (int item = block_index(); item < NODES * parts; item += block_count()) {
    const int node = item % NODES, part = item / NODES;
    const NodeBuffer buffer = {outbox.row(node), capacity};
    int taken = 0;
#pragma unroll 1
    for (int first = 0; first < tokens; first += THREADS) {
      const int token = first + thread_index();
      const bool goes = token < tokens && goes_to(node, places, token);
      const Vector<int, 2> counts = count_chosen(goes);
      const int entry = goes && taken + counts.at[0] < capacity ? taken + counts.at[0] : -1;
      if (goes) chosen_tokens[counts.at[0]] = token;
      if (part == 0 && token < tokens) entries(node, token) = entry;
      sync_block();

      const int newcomers = ws::min(counts.at[1], capacity - taken);
#pragma unroll 1
      for (int i = part * THREADS + thread_index(); i < newcomers * TOP_K; i += parts * THREADS) {
        const int from = chosen_tokens[i / TOP_K], to = taken + i / TOP_K, slot = i % TOP_K;
        if (slot == 0) buffer.tokens()[to] = from;
        buffer.places(to)[slot] = places(from, slot);
        buffer.weights(to)[slot] = weights.data          ? weights(from, slot)
                                   : narrow_weights.data ? widen(narrow_weights(from, slot))
                                                         : 1.0f;
      }
#pragma unroll 1
      for (int i = part * WARPS + thread_index() / WARP_SIZE; i < newcomers * chunks;
           i += parts * WARPS)
        Chunk(messages.data + static_cast<int64>(chosen_tokens[i / chunks]) * message_bytes,
              i % chunks, vectors)
            .write_to(buffer.message(taken + i / chunks, message_bytes));
      taken += counts.at[1];
    }

    if (part != parts - 1) continue;
#pragma unroll 1
    for (int i = thread_index(); lengths.data && i < EXPERTS; i += THREADS)
      buffer.lengths()[i] = lengths(i);
    if (thread_index() == 0) *buffer.count() = ws::min(taken, capacity);
    if (thread_index() == 0 && taken > capacity) call.refuse(TOO_MANY_FOR_NODE, rank);
  }
}
