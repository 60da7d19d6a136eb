// What one block of dispatch.cu does.
#pragma once
#include "ep/receive.cuh"
#include "ep/send.cuh"

// A block's shared memory.
struct Room {
  union {
    int lengths[EXPERTS + 1];
    Layout layout;
  };
  ExchangeCall::Roll roll;
};

// Calls `receive` with a Fetcher once all ranks have sent, and says whether it has.
// clang-format off
template <class Receive>
WS_INLINE bool run_dispatch(Room& room, Receive receive, {{references}}) {
  // clang-format on
  ExchangeCall call(scratch, status, rank, signature, deadline_ms, shares_gpu, flagged_words);
  const int message_bytes = pieces == HIDDEN / 16 ? FP8_MESSAGE_BYTES : PLAIN_MESSAGE_BYTES;
  const Mail mail = {mail_lengths, mail_places, mail_messages, max_tokens, message_bytes, call};
  uint32 absent = call.ranks_in(masked);
  if (tokens > max_tokens) {
    call.refuse(TOO_MANY_TOKENS, rank);
    return false;
  }

  if (halves & SEND) {
    // A block places the slots of a range of tokens. It counts those before for itself, which
    // costs less than a wait between blocks.
    int* const lengths = room.lengths;
    const Choices choices = {ids, ids_are_wide != 0, expert_map, known_ids};
    const int share = ceil_div(tokens, block_count()),
              first = lesser(block_index() * share, tokens);
#pragma unroll 1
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
#pragma unroll 1
    for (int i = thread_index(); block_index() == block_count() - 1 && i < RANKS * (EXPERTS + 1);
         i += thread_count()) {
      const int peer = i / (EXPERTS + 1), index = i % (EXPERTS + 1);
      if (!(absent >> peer & 1)) mail.lengths_at(peer, rank)[index] = lengths[index];
    }
    call.arrive(absent);
  }

  if (!(halves & RECEIVE) || !call.await_arrivals(room.roll, absent, masked, waited)) return false;
  const Results results = {out,      out_scales,  packed_scales, sources,       counts,  runs,
                           received, slot_counts, homes,         has_gaps != 0, capacity};
  lay_out(room.layout, mail, absent, results);
  call.finish_as_grid();
  receive(Fetcher{room.layout, mail, results, pieces});
  return true;
}
