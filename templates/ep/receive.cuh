// The second half of a dispatch: laying out the runs, and fetching each token once for all its
// rows.
#pragma once
#include "ep/exchange.cuh"

// Rows are in order of expert, then of sender, then of token. Each block works this out for itself.
struct Layout {
  // By sender and local expert: where its run starts among the expert's rows.
  int starts[RANKS][LOCAL_EXPERTS];
  // Each expert's rows; or, where rows have no gaps, where they start, and then their number.
  int experts[LOCAL_EXPERTS + 1];
  int tokens[RANKS];
};

struct Results {
  // [experts, rows, ..] with a count for each expert, or [rows, ..] with ends.
  View<uint8> values;
  View<fp32> scales;
  View<int32> packed_scales;
  View<int32> sources;
  View<int32> counts;
  View<int64> runs;
  View<int32> received;
  // Like `received`, but a slot that repeats an expert counts too.
  View<int32> slot_counts;
  // Given in the fused layer. By row: its origin row, times MAX_RANKS, plus its sender.
  View<int32> origins;
  bool has_gaps;
  // Rows of one expert if there are gaps, and else of all.
  int capacity;
};

// For the whole block, once it has counted each expert's rows.
WS_INLINE void close_gaps(Layout& layout, bool has_gaps) {
  sync_block();
  if (!has_gaps && thread_index() < WARP_SIZE) counts_to_starts<LOCAL_EXPERTS>(layout.experts);
  sync_block();
}

// One block tells the caller of the layout.
WS_INLINE void report_runs(const Layout& layout, const Results& results) {
#pragma unroll 1
  for (int expert = thread_index(); expert < LOCAL_EXPERTS; expert += thread_count()) {
    const int start = results.has_gaps ? 0 : layout.experts[expert];
    const int end = layout.experts[expert + !results.has_gaps];
    results.counts(expert) = ws::min(end, results.capacity);
    if (results.received.data) results.received(expert) += end - start;
#pragma unroll 1
    for (int sender = 0; sender < RANKS; ++sender) {
      const int first = start + layout.starts[sender][expert];
      const int next = sender + 1 < RANKS ? start + layout.starts[sender + 1][expert] : end;
      results.runs(expert, sender) = run_of(first, next - first);
    }
  }
}

// A warp adds `length(sender, expert)` over the runs for `owner`. Its last lane gets the sum.
template <class Length>
WS_INLINE int rows_for(int owner, Length length) {
  int rows = 0;
#pragma unroll 1
  for (int i = lane_index(); i < RANKS * LOCAL_EXPERTS; i += WARP_SIZE)
    rows += length(i / LOCAL_EXPERTS, owner / TP * LOCAL_EXPERTS + i % LOCAL_EXPERTS);
  return ws::inclusive_scan(rows);
}

// The exponents of four scales from `first` on, the first in the lowest byte.
WS_INLINE int packed_exponents(const float* scales, int first) {
  uint32 bytes = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    if (first + i < SCALES) bytes |= (bit_cast<uint32>(scales[first + i]) >> 23 & 0xff) << 8 * i;
  return bytes;
}

// Calls `write(expert, row)` with the values of each lane in `slots`.
template <class Write>
WS_INLINE void for_each_row(uint32 slots, int expert, int row, Write write) {
#pragma unroll 1
  for (; slots != 0; slots &= slots - 1) {
    const int slot = first_lane_of(slots);
    write(ws::shuffle(expert, slot), ws::shuffle(row, slot));
  }
}

// A token crosses once, for the first of this rank's experts that it names. If experts are served
// in waves, the later ones copy it from that row.
//
// The staging buffers give each lane its slot's `slot_info`, and `index_of` gives a token's index
// on its sender.
template <class StagingBuffers>
struct FetcherOf {
  const Layout& layout;
  const StagingBuffers& staging;
  const Results& results;
  // The size of a message's values.
  int vectors;

  WS_INLINE int chunks() const { return ceil_div(vectors, CHUNK); }

  // Whether one chunk for each warp of the grid is all that there is.
  WS_INLINE bool is_little(int blocks) const {
    return most_tokens() * RANKS * chunks() <= warp_count(blocks);
  }

  // The grid's first `blocks` fetch for the experts before `end`.
  WS_INLINE void fetch(int end, int blocks) const {
    fetch_between(0, end, warp_number(blocks), warp_count(blocks), chunks());
  }

  // Some `warps` of the grid do so from `first` on, once the earlier experts have their rows.
  // They cut each token in so many `parts`.
  WS_INLINE void fetch_between(int first, int end, int warp, int warps, int parts) const {
    const int rank = staging.rank(), lane = lane_index(), items = most_tokens() * RANKS * parts;
#pragma unroll 1
    for (int item = warp; item < items; item += warps) {
      const int part = item % parts, token = item / parts / RANKS,
                sender = (item / parts + rank) % RANKS;
      if (token >= layout.tokens[sender]) continue;
      const int place = staging.slot_info(sender, token, lane);
      const int expert =
          (place >= 0 ? expert_at(place) : ws::max(repeat_of(place), 0)) % LOCAL_EXPERTS;
      const int row = (results.has_gaps ? 0 : layout.experts[expert]) +
                      layout.starts[sender][expert] + position_at(place);
      const bool has_row = place >= 0 && row < results.capacity;
      const uint32 due = ws::ballot(has_row && expert >= first && expert < end);
      if (due == 0) continue;

      const uint8* source = staging.message_at(sender, token);
      const uint32 served = ws::ballot(has_row && expert < first);
      if (served != 0) {
        source = results.values.row(ws::shuffle(row, first_lane_of(served)));
      } else if (part == 0) {
        if (has_row && results.sources.data)
          results.sources(expert, row) = staging.index_of(sender, token);
        if (has_row && results.origins.data)
          results.origins(row) = origin_row(token, lane, rank % TP) * MAX_RANKS + sender;
        if (place != -1 && results.slot_counts.data)
          ws::atomic_increment(&results.slot_counts(expert));
      }
#pragma unroll 1
      for (int chunk = part; chunk < chunks(); chunk += parts) {
        const Chunk held(source, chunk, vectors);
        // The last chunk is the shortest, so it also brings the scales, for all experts at once.
        if (served == 0 && chunk == chunks() - 1)
          copy_scales(source, ws::ballot(has_row), expert, row);
        for_each_row(due, expert, row,
                     [&](int expert, int row) { held.write_to(results.values.row(expert, row)); });
      }
    }
  }

 private:
  WS_INLINE int most_tokens() const { return greatest_of<RANKS>(layout.tokens); }

  WS_INLINE void copy_scales(const uint8* message, uint32 slots, int own_expert,
                             int own_row) const {
    const float* scales = reinterpret_cast<const float*>(message + HIDDEN);
    const int lane = lane_index();
    const int words = results.scales.data          ? SCALES
                      : results.packed_scales.data ? ceil_div(SCALES, 4)
                                                   : 0;
    constexpr int AT_ONCE = ws::min(2, ceil_div(SCALES, WARP_SIZE));
#pragma unroll 1
    for (int first = lane; first - lane < words; first += AT_ONCE * WARP_SIZE) {
      int held[AT_ONCE];
#pragma unroll
      for (int i = 0; i < AT_ONCE; ++i) {
        const int index = ws::min(first + i * WARP_SIZE, words - 1);
        held[i] = results.packed_scales.data ? packed_exponents(scales, 4 * index)
                                             : bit_cast<int>(scales[index]);
      }
      for_each_row(slots, own_expert, own_row, [&](int expert, int row) {
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) {
          const int index = first + i * WARP_SIZE;
          if (index >= words) continue;
          if (results.packed_scales.data)
            results.packed_scales(expert, row, index) = held[i];
          else
            results.scales(expert, row, index) = bit_cast<float>(held[i]);
        }
      });
    }
  }
};
