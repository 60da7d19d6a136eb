// What one block of combine.cu does.
#pragma once
#include "ep/rows.cuh"
#include "ep/staging.cuh"

// What a lane knows of its slot. Only one of the weights is given.
struct Slot {
  int place = -1;
  float weight = 1.0f;
  Element narrow_weight = {};
};

// IS_SENT says that this kernel has sent each row to its origin row, so that none needs fetching.
// clang-format off
template <bool IS_SENT>
WS_INLINE void run_combine(Verdict& verdict, {{references}}) {
  // clang-format on
  ExchangeCall call(scratch, status, rank, IS_SENT ? signature : signature_with(signature, agreed),
                    deadline_ms, flagged_words);
  uint32 absent = call.ranks_in(masked);
  if constexpr (IS_SENT) call.blocks = ExchangeCall::blocks_after_meeting(scratch, rank);
  if (!(halves & RECEIVE)) ws::pdl_launch_dependents();
  if (halves & SEND) {
    if constexpr (!IS_SENT) {
      call.take_seat();
#pragma unroll 1
      for (int i = block_index() * thread_count() + thread_index(); i < RANKS * LOCAL_EXPERTS;
           i += block_count() * thread_count()) {
        const int origin = i / LOCAL_EXPERTS, expert = i % LOCAL_EXPERTS;
        if (!(absent >> origin & 1))
          runs_at(staged_runs, origin, rank)[expert] =
              runs(expert, origin) + run_of(expert * expert_pitch, 0);
      }
      if (rows.data) copy_to_area(rows, runs, expert_pitch, capacity, area, rank);
    }
    call.arrive(absent);
  }
  if (!(halves & RECEIVE)) return;

  // Each batch of rows is a trip over the link. The fused layer has fewer warps, and the registers
  // to keep the next item's slots in flight too.
  constexpr int BATCH = ws::min(TOP_K, IS_SENT ? 8 : VECTORS_IN_FLIGHT);
  constexpr int CHUNKS = ceil_div(VECTORS, WARP_SIZE);
  const auto slot_of = [&](uint32 item) {
    const int token = item / CHUNKS, index = lane_index();
    Slot slot;
    if (index >= TOP_K || token >= tokens) return slot;
    slot.place = places(token, index);
    if (weights.data) slot.weight = weights(token, index);
    if (narrow_weights.data) slot.narrow_weight = narrow_weights(token, index);
    return slot;
  };
  // A lane asks for one cache line. Origin rows follow each other, whatever the slots hold.
  const auto prefetch_rows = [&](uint32 item) {
    constexpr int LINE = 128 / sizeof(Element), LINES = WARP_SIZE * WIDTH / LINE;
    const int token = item / CHUNKS, row = lane_index() / LINES;
    const int column = (item % CHUNKS * LINES + lane_index() % LINES) * LINE;
    if (token < tokens && row < TOP_K * TP && column < HIDDEN)
      prefetch_far(row_of(area, rank, origin_row(token, 0, 0) + row) + column);
  };
  Slot next = IS_SENT ? slot_of(warp_number(call.blocks)) : Slot();
  if (!call.await_arrivals(verdict, absent, masked, waited, !IS_SENT)) return;
  if constexpr (IS_SENT) ws::pdl_launch_dependents();
  const int warps = warp_count(call.blocks);
#pragma unroll 1
  for (uint32 item = warp_number(call.blocks); item < tokens * CHUNKS; item += warps) {
    const int token = item / CHUNKS, vector = item % CHUNKS * WARP_SIZE + lane_index();
    // Lanes past the row's end repeat its last vector, and store nothing.
    const int column = ws::min(vector, VECTORS - 1) * WIDTH;
    const Slot slot = IS_SENT ? next : slot_of(item);
    const int place = slot.place;
    const uint32 expert = expert_at(place);
    const float weight = narrow_weights.data ? widen(slot.narrow_weight) : slot.weight;
    if constexpr (IS_SENT) {
      next = slot_of(item + warps);
      prefetch_rows(item + warps);
    }
    float sums[WIDTH] = {};
#pragma unroll 1
    for (int shard = 0; shard < TP; ++shard) {
      if constexpr (IS_SENT) {
        const int row = origin_row(token, first_slot_with(place), shard);
        add_slots<BATCH>(sums, area, rank, place >= 0 ? row : -1, place >= 0 ? weight : 0.0f,
                         column);
        continue;
      }
      const int owner = expert < EXPERTS ? expert / LOCAL_EXPERTS * TP + shard : rank;
      const bool is_there = expert < EXPERTS && !(absent >> owner & 1);
      const int64 run = is_there ? runs_at(staged_runs, rank, owner)[expert % LOCAL_EXPERTS] : 0;
      add_runs<BATCH>(sums, area, area_rows, owner, run, place, weight, column);
    }
    if (vector >= VECTORS) continue;
    if (shared.data) add(sums, load<WIDTH>(shared.row(token) + column), 1.0f);
    write_sums(sums, token, column, out, out_scale);
  }

  // The caller may write the area again as soon as this kernel ends.
  if constexpr (IS_SENT)
    call.finish_as_grid();
  else
    call.finish_together(absent, masked);
}
