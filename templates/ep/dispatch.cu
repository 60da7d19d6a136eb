// clang-format off
/* warpsmith
format = 1
kernel = "ep_dispatch"
about = "brings each token to the rows of its experts on whichever ranks, as FP8 if asked"

[parameters]
RANKS = { type = "int", min = 1, max = 16, about = "ranks of the group" }
TP = { type = "int", min = 1, max = 16, default = 1, about = "consecutive ranks that hold shards of the same experts" }
EXPERTS = { type = "int", min = 1, max = 1024, about = "experts of all ranks" }
TOP_K = { type = "int", min = 1, max = 32, about = "slots of a token" }
HIDDEN = { type = "int", min = 16, max = 1048576, multiple_of = 16, about = "channels of a token" }
DTYPE = { type = "dtype", one_of = ["bf16", "fp16"], default = "bf16", about = "type of tokens that are not FP8" }

[arguments]
scratch = "Symmetric"
status = "View<int64>"
rank = "int32"
signature = "int32"
deadline_ms = "int32"
shares_gpu = "int32"
flagged_words = "int32"
halves = "int32"
masked = "View<int32>"
waited = "View<int64>"
agreed = "View<const int32>"
tokens = "int32"
max_tokens = "int32"
mail_lengths = "Symmetric"
mail_places = "Symmetric"
mail_messages = "Symmetric"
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
out = "View<uint8>"
out_scales = "View<fp32>"
packed_scales = "View<int32>"
sources = "View<int32>"
counts = "View<int32>"
runs = "View<int64>"
received = "View<int32>"
slot_counts = "View<int32>"
homes = "View<int32>"
has_gaps = "int32"
capacity = "int32"
stamp = "View<int32>"
*/
#include "ep/dispatch.cuh"

extern "C" __global__ void __launch_bounds__(1024, 1) ep_dispatch({{arguments}}) {
  __shared__ Room room;
  run_dispatch<false>(room, [](const Fetcher& fetcher) { fetcher.fetch(LOCAL_EXPERTS); }, {{names}});
}
// clang-format on
