// What one block of combine.cu does.
#pragma once
#include "ep/exchange.cuh"

constexpr int WIDTH = 8;
constexpr int PIECES = HIDDEN / WIDTH;

WS_INLINE Element* row_of(const Symmetric& area, int holder, int row) {
  return reinterpret_cast<Element*>(area.at[holder]) + static_cast<int64>(row) * HIDDEN;
}

// By holder of the rows and its expert: where the home rank's run lies in that holder's area.
WS_INLINE int64* runs_at(const Symmetric& mail, int home, int holder) {
  return reinterpret_cast<int64*>(mail.at[home]) + holder * LOCAL_EXPERTS;
}

// Copies the rows that dispatch has filled, of at most `capacity`, to this rank's area.
WS_INLINE void copy_to_area(View<const Element> rows, View<const int64> runs, int expert_pitch,
                            int capacity, const Symmetric& area, int rank) {
  constexpr int CHUNKS = ceil_div(PIECES, CHUNK);
  __shared__ int starts[LOCAL_EXPERTS + 1];
  // Rows without gaps count as one expert's.
#pragma unroll 1
  for (int expert = thread_index(); expert < LOCAL_EXPERTS; expert += thread_count()) {
    const int64 last = runs(expert, RANKS - 1);
    const bool counts = expert_pitch != 0 || expert == LOCAL_EXPERTS - 1;
    starts[expert] = counts ? clamp(first_of(last) + length_of(last), 0, capacity) : 0;
  }
  sync_block();
  if (thread_index() < WARP_SIZE) counts_to_starts<LOCAL_EXPERTS>(starts);
  sync_block();
  int expert = 0;
#pragma unroll 1
  for (int item = warp_number(); item < starts[LOCAL_EXPERTS] * CHUNKS; item += warp_count()) {
    while (item / CHUNKS >= starts[expert + 1]) ++expert;
    const int row = item / CHUNKS - starts[expert];
    Chunk(rows.row(expert, row), item % CHUNKS, PIECES)
        .write_to(row_of(area, rank, expert * expert_pitch + row));
  }
}

WS_INLINE void add(float (&sums)[WIDTH], const Vector<Element, WIDTH>& piece, float weight) {
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) sums[i] = fused(weight, widen(piece.at[i]), sums[i]);
}

// Adds the rows that the lanes name, one for each slot, in the order of the slots.
template <int BATCH>
WS_INLINE void add_slots(float (&sums)[WIDTH], const Symmetric& area, int holder, int row,
                         float weight, int column) {
  const int source = row < 0 ? -1 : row * MAX_RANKS + holder;
#pragma unroll 1
  for (int first = 0; first < TOP_K; first += BATCH) {
    Vector<Element, WIDTH> pieces[BATCH] = {};
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const int from = from_lane(source, first + i);
      if (from >= 0)
        pieces[i] = load<WIDTH>(row_of(area, from % MAX_RANKS, from / MAX_RANKS) + column);
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) add(sums, pieces[i], from_lane(weight, first + i));
  }
}

// The first slot of the warp's token that has this lane's place. It has the row for them all.
WS_INLINE int first_slot_with(int place) {
  int first = 0;
#pragma unroll
  for (int slot = TOP_K - 1; slot >= 0; --slot)
    if (from_lane(place, slot) == place) first = slot;
  return first;
}

// What a lane knows of its slot. Only one of the weights is given.
struct Slot {
  int place = -1;
  float weight = 1.0f;
  Element narrow_weight = {};
};

// IS_SENT says that this kernel has sent each row to its home row, so that none needs fetching.
// clang-format off
template <bool IS_SENT>
WS_INLINE void run_combine(ExchangeCall::Roll& roll, {{references}}) {
  // clang-format on
  ExchangeCall call(scratch, status, rank, signature, deadline_ms, shares_gpu, flagged_words);
  uint32 absent = call.ranks_in(masked);
  if (halves & SEND) {
    if constexpr (!IS_SENT) {
#pragma unroll 1
      for (int i = block_index() * thread_count() + thread_index(); i < RANKS * LOCAL_EXPERTS;
           i += block_count() * thread_count()) {
        const int home = i / LOCAL_EXPERTS, expert = i % LOCAL_EXPERTS;
        if (!(absent >> home & 1))
          runs_at(mail_runs, home, rank)[expert] =
              runs(expert, home) + run_of(expert * expert_pitch, 0);
      }
      if (rows.data) copy_to_area(rows, runs, expert_pitch, capacity, area, rank);
    }
    call.arrive(absent);
  }
  if (!(halves & RECEIVE) || !call.await_arrivals(roll, absent, masked, waited)) return;

  // The fused layer has fewer warps, and the registers to keep more in flight: more rows, and the
  // next item's slots.
  constexpr int BATCH = lesser(TOP_K, IS_SENT ? 8 : 4);
  constexpr int CHUNKS = ceil_div(PIECES, WARP_SIZE);
  const auto slot_of = [&](uint32 item) {
    const int token = item / CHUNKS, index = lane_index();
    Slot slot;
    if (index >= TOP_K || token >= tokens) return slot;
    slot.place = places(token, index);
    if (weights.data) slot.weight = weights(token, index);
    if (narrow_weights.data) slot.narrow_weight = narrow_weights(token, index);
    return slot;
  };
  Slot next = IS_SENT ? slot_of(warp_number()) : Slot();
#pragma unroll 1
  for (uint32 item = warp_number(); item < tokens * CHUNKS; item += warp_count()) {
    const int token = item / CHUNKS, piece = item % CHUNKS * WARP_SIZE + lane_index();
    // Lanes past the row's end repeat its last piece, and store nothing.
    const int column = lesser(piece, PIECES - 1) * WIDTH;
    const Slot slot = IS_SENT ? next : slot_of(item);
    const int place = slot.place;
    const uint32 expert = expert_at(place);
    const float weight = narrow_weights.data ? widen(slot.narrow_weight) : slot.weight;
    if constexpr (IS_SENT) next = slot_of(item + warp_count());
    float sums[WIDTH] = {};
#pragma unroll 1
    for (int shard = 0; shard < TP; ++shard) {
      if constexpr (IS_SENT) {
        const int row = home_row(token, first_slot_with(place), shard);
        add_slots<BATCH>(sums, area, rank, place >= 0 ? row : -1, place >= 0 ? weight : 0.0f,
                         column);
        continue;
      }
      const int holder = expert < EXPERTS ? expert / LOCAL_EXPERTS * TP + shard : rank;
      const bool is_there = expert < EXPERTS && !(absent >> holder & 1);
      const int64 run = is_there ? runs_at(mail_runs, rank, holder)[expert % LOCAL_EXPERTS] : 0;
      const uint32 row = static_cast<uint32>(first_of(run)) + position_at(place);
      // An unused slot's weight may be NaN.
      const bool is_used = position_at(place) < length_of(run) && row < area_rows;
      add_slots<BATCH>(sums, area, holder, is_used ? static_cast<int>(row) : -1,
                       is_used ? weight : 0.0f, column);
    }
    if (piece >= PIECES) continue;
    if (shared.data) add(sums, load<WIDTH>(shared.row(token) + column), 1.0f);
    if (out_scale.data) {
      const float inverse = reciprocal(out_scale(0));
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) sums[i] *= inverse;
      store(reinterpret_cast<NativeFp8*>(out.row(token)) + column, narrow<NativeFp8>(sums));
    } else {
      store(reinterpret_cast<Element*>(out.row(token)) + column, narrow<Element>(sums));
    }
  }

  // The caller may write the area again as soon as this kernel ends.
  if constexpr (!IS_SENT) {
    call.arrive(absent);
    if (!call.await_arrivals(roll, absent, masked, {})) return;
  }
  call.finish_as_grid();
}
