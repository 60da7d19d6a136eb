// clang-format off
/* warpsmith
format = 1
kernel = "ep_stage"
about = "between nodes, a dispatch's first step: gives each slot its place, and casts each token once"

[parameters]
RANKS = { type = "int", min = 2, max = 256, about = "ranks of the group" }
NODE_SIZE = { type = "int", min = 1, max = 16, about = "ranks of a node" }
TP = { type = "int", min = 1, max = 16, default = 1, about = "consecutive ranks that hold shards of the same experts" }
EXPERTS = { type = "int", min = 1, max = 1024, about = "experts of all ranks" }
TOP_K = { type = "int", min = 1, max = 32, about = "slots of a token" }
HIDDEN = { type = "int", min = 16, max = 1048576, multiple_of = 16, about = "channels of a token" }
DTYPE = { type = "dtype", one_of = ["bf16", "fp16"], default = "bf16", about = "type of tokens that are not FP8" }

[arguments]
tokens = "int32"
x = "View<const uint8>"
x_scales = "View<const fp32>"
cast = "int32"
pieces = "int32"
ids = "View<const int32>"
ids_are_wide = "int32"
expert_map = "View<const int32>"
known_ids = "int32"
invalid_ids = "View<int32>"
places = "View<int32>"
drawn = "View<int32>"
lengths = "View<int32>"
messages = "View<uint8>"
*/
#include "ep/send.cuh"
#include "moe/drawn.cuh"

extern "C" __global__ void __launch_bounds__(1024, 1) ep_stage({{arguments}}) {
  // clang-format on
  __shared__ int counted[EXPERTS + 1];
  admit_next_kernel();
  await_previous_kernel();
  clear_drawn(drawn);
  const auto write = [&] {
    write_messages(x, x_scales, static_cast<Cast>(cast), tokens, pieces, messages.data,
                   message_bytes_of(pieces));
  };
  place_share(
      {ids, ids_are_wide != 0, expert_map, known_ids}, tokens, counted, places, invalid_ids,
      [](int, int, int, int) {}, write);
  for (int i = thread_index(); block_index() == block_count() - 1 && i < EXPERTS;
       i += thread_count())
    lengths(i) = counted[i];
}
