// clang-format off
/* warpsmith
format = 1
kernel = "ep_stage"
about = "between nodes, a dispatch's first step: gives each slot its place, and casts each token once"

[parameters]
#include "ep/nodes/parameters.toml"

[arguments]
tokens = "int32"
#include "ep/send_arguments.toml"
lengths = "View<int32>"
messages = "View<uint8>"
*/
#include "ep/send.cuh"
#include "moe/tile_counters.cuh"

extern "C" __global__ void __launch_bounds__(1024, 1) ep_stage({{arguments}}) {
  // clang-format on
  __shared__ int counted[EXPERTS + 1];
  ws::pdl_launch_dependents();
  ws::pdl_wait();
  clear_tile_counters(tile_counters);
  const auto write = [&] {
    write_messages(x, x_scales, static_cast<Cast>(cast), tokens, vectors, messages.data,
                   message_bytes_of(vectors));
  };
  place_share(
      {ids, ids_are_wide != 0, expert_map, known_ids}, tokens, counted, places, invalid_ids,
      [](int, int, int, int) {}, write);
  for (int i = thread_index(); block_index() == block_count() - 1 && i < EXPERTS;
       i += thread_count())
    lengths(i) = counted[i];
}
