// What one block of dispatch.cu does.
#pragma once
#include "ep/receive.cuh"
#include "ep/send.cuh"
#include "ep/staging.cuh"
#include "moe/tile_counters.cuh"

// A block's shared memory.
struct SharedStorage {
  union {
    int lengths[EXPERTS + 1];
    Layout layout;
  };
  Verdict verdict;
};

using Fetcher = FetcherOf<StagingBuffers>;

WS_INLINE void lay_out(Layout& layout, const StagingBuffers& staging, uint32 absent,
                       const Results& results) {
  const int rank = staging.call.rank, first_expert = rank / TP * LOCAL_EXPERTS;
  const auto length = [&](int sender, int index) {
    return absent >> sender & 1
               ? 0
               : ws::clamp(staging.lengths_at(rank, sender)[index], 0, staging.max_tokens);
  };
  if (thread_index() < RANKS) layout.tokens[thread_index()] = length(thread_index(), EXPERTS);
#pragma unroll 1
  for (int expert = thread_index(); expert < LOCAL_EXPERTS; expert += thread_count()) {
    int rows = 0;
#pragma unroll
    for (int sender = 0; sender < RANKS; ++sender) {
      layout.starts[sender][expert] = rows;
      rows += length(sender, first_expert + expert);
    }
    layout.experts[expert] = rows;
  }
  close_gaps(layout, results.has_gaps);

  // The GEMMs of a fused layer read the counts at once, so every block writes the same.
#pragma unroll 1
  for (int expert = thread_index(); results.origins.data && expert < LOCAL_EXPERTS;
       expert += thread_count())
    results.counts(expert) = ws::min(layout.experts[expert + 1], results.capacity);

  // The last block has the fewest tokens to fetch.
  if (block_index() != staging.call.blocks - 1) return;
  report_runs(layout, results);
  // Every rank has all the lengths, and so finds the same rank that lacks room.
#pragma unroll 1
  for (int owner = 0; !results.has_gaps && thread_index() < WARP_SIZE && owner < RANKS; owner += TP)
    if (rows_for(owner, length) > results.capacity && lane_index() == WARP_SIZE - 1)
      staging.call.refuse(TOO_MANY_ROWS, owner);
}

// Calls `receive` with a Fetcher once all ranks have sent, and says whether it has. The fused layer
// has no handle and no given scale, and no registers to spare for them.
// clang-format off
template <bool IS_FUSED, class Receive>
WS_INLINE bool run_dispatch(SharedStorage& storage, Receive receive, {{references}}) {
  // clang-format on
  ExchangeCall call(scratch, status, rank, IS_FUSED ? signature : signature_with(signature, agreed),
                    deadline_ms, flagged_words);
  const int message_bytes = message_bytes_of(vectors);
  const StagingBuffers staging = {staged_lengths, staged_places, staged_messages,
                                  max_tokens,     message_bytes, call};
  uint32 absent = call.ranks_in(masked);
  if (tokens > max_tokens) {
    call.refuse(TOO_MANY_TOKENS, rank);
    return false;
  }

  if (!(halves & RECEIVE)) ws::pdl_launch_dependents();
  if (halves & SEND) {
    call.take_seat();
    clear_tile_counters(tile_counters);
    if (!IS_FUSED && stamp.data && block_index() == 0 && thread_index() == 0)
      stamp(0) = call.epoch();
    int* const lengths = storage.lengths;
    const auto publish = [&](int token, int slot, int expert, int slot_info) {
#pragma unroll 1
      for (int peer = 0; peer < RANKS; ++peer)
        if (!(absent >> peer & 1))
          staging.places_at(peer, call.rank, token)[slot] =
              expert >= 0 && expert / LOCAL_EXPERTS == peer / TP ? slot_info : -1;
    };
    const auto write = [&] {
      write_messages(x, x_scales, static_cast<Cast>(cast), tokens, vectors,
                     staging.message_at(call.rank, 0), message_bytes);
    };
    place_share({ids, ids_are_wide != 0, expert_map, known_ids}, tokens, lengths, places,
                invalid_ids, publish, write);
#pragma unroll 1
    for (int i = thread_index(); block_index() == block_count() - 1 && i < RANKS * (EXPERTS + 1);
         i += thread_count()) {
      const int peer = i / (EXPERTS + 1), index = i % (EXPERTS + 1);
      if (!(absent >> peer & 1)) staging.lengths_at(peer, rank)[index] = lengths[index];
    }
    call.arrive(absent);
  }

  if (!(halves & RECEIVE) || !call.await_arrivals(storage.verdict, absent, masked, waited))
    return false;
  if constexpr (!IS_FUSED) ws::pdl_launch_dependents();
  const Results results = {out,      out_scales,  packed_scales, sources,       counts,  runs,
                           received, slot_counts, origins,       has_gaps != 0, capacity};
  lay_out(storage.layout, staging, absent, results);
  call.finish_as_grid();
  receive(Fetcher{storage.layout, staging, results, vectors});
  return true;
}
