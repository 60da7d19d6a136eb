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
out = "View<uint8>"
out_scales = "View<fp32>"
packed_scales = "View<int32>"
sources = "View<int32>"
counts = "View<int32>"
runs = "View<int64>"
received = "View<int32>"
has_gaps = "int32"
capacity = "int32"
*/
#include "ep/receive.cuh"
#include "ep/send.cuh"

extern "C" __global__ void __launch_bounds__(1024, 1) ep_dispatch({{arguments}}) {
  // clang-format on
  Call<RANKS> call(scratch, status, rank, signature, deadline_ms, shares_gpu, flagged_words);
  const Mail mail = {mail_lengths, mail_places, mail_messages, max_tokens, call};
  uint32 absent = call.ranks_in(masked);
  if (tokens > max_tokens) return call.refuse(TOO_MANY_TOKENS, rank);

  if (halves & SEND) {
    // A block places the slots of a range of tokens. It counts those before for itself, which
    // costs less than a wait between blocks.
    __shared__ int lengths[EXPERTS + 1];
    const Choices choices = {ids, ids_are_wide != 0, expert_map, known_ids};
    const int share = ceil_div(tokens, block_count()),
              first = lesser(block_index() * share, tokens);
    for (int i = thread_index(); i <= EXPERTS; i += thread_count())
      lengths[i] = i < EXPERTS ? 0 : tokens;
    sync_block();
    count_rows(choices, first, lengths);
    sync_block();
    if (thread_index() < WARP_SIZE)
      place_slots(choices, first, lesser(first + share, tokens), lengths, mail, absent, places,
                  invalid_ids);
    else
      write_messages(x, x_scales, static_cast<Cast>(cast), tokens, pieces, mail);
    sync_block();
    for (int i = thread_index(); block_index() == block_count() - 1 && i < RANKS * (EXPERTS + 1);
         i += thread_count()) {
      const int peer = i / (EXPERTS + 1), index = i % (EXPERTS + 1);
      if (!(absent >> peer & 1)) mail.lengths_at(peer, rank)[index] = lengths[index];
    }
    call.arrive(absent);
  }

  if (!(halves & RECEIVE) || !call.await_arrivals(absent, masked, waited)) return;
  __shared__ Layout layout;
  const Results results = {out,  out_scales, packed_scales, sources, counts,
                           runs, received,   has_gaps != 0, capacity};
  lay_out(layout, mail, absent, results);
  fetch_tokens(layout, mail, pieces, results);
  call.finish();
}
