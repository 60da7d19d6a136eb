// The experts' results in the ranks' areas, and their sums.
#pragma once
#include "ep/exchange.cuh"

constexpr int WIDTH = 8;
constexpr int VECTORS = HIDDEN / WIDTH;

WS_INLINE Element* row_of(const Symmetric& area, int owner, int row) {
  return reinterpret_cast<Element*>(area.at[owner]) + static_cast<int64>(row) * HIDDEN;
}

// By owner of the rows and its expert: where the origin rank's run lies in that owner's area.
WS_INLINE int64* runs_at(const Symmetric& staging, int origin, int owner) {
  return reinterpret_cast<int64*>(staging.at[origin]) + owner * LOCAL_EXPERTS;
}

// Copies the rows that dispatch has filled, of at most `capacity`, to this rank's area.
WS_INLINE void copy_to_area(View<const Element> rows, View<const int64> runs, int expert_pitch,
                            int capacity, const Symmetric& area, int rank) {
  constexpr int CHUNKS = ceil_div(VECTORS, CHUNK);
  __shared__ int starts[LOCAL_EXPERTS + 1];
  // Rows without gaps count as one expert's.
#pragma unroll 1
  for (int expert = thread_index(); expert < LOCAL_EXPERTS; expert += thread_count()) {
    const int64 last = runs(expert, RANKS - 1);
    const bool counts = expert_pitch != 0 || expert == LOCAL_EXPERTS - 1;
    starts[expert] = counts ? ws::clamp(first_of(last) + length_of(last), 0, capacity) : 0;
  }
  sync_block();
  if (thread_index() < WARP_SIZE) counts_to_starts<LOCAL_EXPERTS>(starts);
  sync_block();
  int expert = 0;
#pragma unroll 1
  for (int item = warp_number(); item < starts[LOCAL_EXPERTS] * CHUNKS; item += warp_count()) {
    while (item / CHUNKS >= starts[expert + 1]) ++expert;
    const int row = item / CHUNKS - starts[expert];
    Chunk(rows.row(expert, row), item % CHUNKS, VECTORS)
        .write_to(row_of(area, rank, expert * expert_pitch + row));
  }
}

WS_INLINE void add(float (&sums)[WIDTH], const Vector<Element, WIDTH>& vector, float weight) {
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) sums[i] = ws::fma(weight, widen(vector.at[i]), sums[i]);
}

// Adds the rows that the lanes name, one for each slot, in the order of the slots.
template <int BATCH>
WS_INLINE void add_slots(float (&sums)[WIDTH], const Symmetric& area, int owner, int row,
                         float weight, int column) {
  const int source = row < 0 ? -1 : row * MAX_RANKS + owner;
#pragma unroll 1
  for (int first = 0; first < TOP_K; first += BATCH) {
    Vector<Element, WIDTH> vectors[BATCH] = {};
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const int from = ws::shuffle(source, first + i);
      if (from >= 0)
        vectors[i] = load<WIDTH>(row_of(area, from % MAX_RANKS, from / MAX_RANKS) + column);
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) add(sums, vectors[i], ws::shuffle(weight, first + i));
  }
}

// The same, for the row that each lane's `place` has in its `run`, if it has one.
template <int BATCH>
WS_INLINE void add_runs(float (&sums)[WIDTH], const Symmetric& area, int area_rows, int owner,
                        int64 run, int place, float weight, int column) {
  const uint32 row = static_cast<uint32>(first_of(run)) + position_at(place);
  // An unused slot's weight may be NaN.
  const bool is_used = position_at(place) < length_of(run) && row < area_rows;
  add_slots<BATCH>(sums, area, owner, is_used ? static_cast<int>(row) : -1, is_used ? weight : 0.0f,
                   column);
}

// The result is FP8 if it has a scale.
WS_INLINE void write_sums(float (&sums)[WIDTH], int token, int column, const View<uint8>& out,
                          const View<const fp32>& out_scale) {
  if (out_scale.data) {
    const float inverse = reciprocal(out_scale(0));
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) sums[i] *= inverse;
    store(reinterpret_cast<NativeFp8*>(out.row(token)) + column, narrow<NativeFp8>(sums));
  } else {
    store(reinterpret_cast<Element*>(out.row(token)) + column, narrow<Element>(sums));
  }
}
