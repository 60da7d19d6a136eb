// clang-format off
/* warpsmith
format = 1
kernel = "engram_relay"
about = "a step of a fetch between nodes: asks all nodes for the rows, serves this node's, or picks each from its node's answer"

[parameters]
ROW_BYTES = { type = "int", min = 4, max = 1048576, multiple_of = 4, about = "size of a row" }

[arguments]
#include "engram/arguments.toml"
step = "int32"
first = "int32"
node = "int32"
nodes = "int32"
inbox = "View<const uint8>"
outbox = "View<uint8>"
*/
#include "engram/gather.cuh"
// clang-format on

enum Step { ASK, SERVE, PICK };

// It takes `count` of the call's entries, from `first` on. Each has its own place in every answer.
// clang-format off
extern "C" __global__ void __launch_bounds__(THREADS) engram_relay({{arguments}}) {
  // clang-format on
  ws::pdl_launch_dependents();
  ws::pdl_wait();
  const uint32 node_rows = all_rows / nodes;
  const auto index_of = [&](int entry) -> uint32 {
    return read_index(&indices(first + entry), indices_are_wide);
  };

  if (step == ASK) {
    for (int i = block_index() * THREADS + thread_index(); i < count; i += block_count() * THREADS)
      reinterpret_cast<uint32*>(outbox.data)[i] = index_of(i);
  } else if (step == SERVE) {
    const auto asked = [&](uint32 entry) {
      return reinterpret_cast<const uint32*>(inbox.row(entry / count))[entry % count] -
             node * node_rows;
    };
    gather(
        nodes * count, node_rows, asked,
        [&](uint32 row, uint32) { return row_in(table, shard_rows, row); },
        [&](uint32 index, const Vec& vector, bool exists) {
          const uint32 vectors = count * VECTORS;
          if (exists)
            store(reinterpret_cast<Vec*>(outbox.row(index / vectors))[index % vectors].at, vector);
        });
  } else {
    gather(
        count, all_rows, index_of,
        [&](uint32 row, uint32 entry) { return inbox.row(row / node_rows) + entry * ROW_BYTES; },
        Deliver{reinterpret_cast<Vec*>(out.data) + first * VECTORS, invalid});
    gather_scales(first, count, all_rows, index_of, {scales, out_scales, scale_words, per_token});
  }
}
