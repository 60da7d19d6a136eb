// Gives each (token, slot) a row, in a stable order by expert.
//
// Each warp places a range of slots, and its block must know how many slots of each expert come
// before and after its own. With few slots every block counts them all, which needs no workspace
// and no wait between blocks. With many, an earlier launch has left each block's counts in
// `histograms`.
#pragma once
#include "moe/local_expert.cuh"
#include "moe/tile_counters.cuh"

namespace sorting {

// clang-format off
constexpr int EXPERTS = {{EXPERTS}};
constexpr int TOP_K = {{TOP_K}};
// clang-format on

constexpr int WARPS = 8;
constexpr int THREADS = WARPS * WARP_SIZE;
// Slots before this block's, those of each of its warps, and those after.
constexpr int RANGES = WARPS + 2;
// A thread totals so many consecutive experts.
constexpr int PER_THREAD = ceil_div(EXPERTS, THREADS);

struct Shared {
  int counts[RANGES][EXPERTS];
  // Of each warp's experts: their rows, and how many have any.
  int rows[WARPS], groups[WARPS];

  // Needs nothing of the kernel before.
  WS_INLINE void clear() {
    for (int i = thread_index(); i < RANGES * EXPERTS; i += THREADS)
      counts[i / EXPERTS][i % EXPERTS] = 0;
    sync_block();
  }
};

WS_INLINE bool is_expert(int id) { return LocalExperts<EXPERTS>::is_expert(id); }

// The lanes that hold the same value, which is at most EXPERTS.
WS_INLINE LaneMask lanes_alike(int value) {
  LaneMask alike = ~LaneMask(0);
#pragma unroll
  for (int bit = 1; bit <= EXPERTS; bit *= 2) {
    const LaneMask set = ws::ballot(value & bit);
    alike &= value & bit ? set : ~set;
  }
  return alike;
}

// Where the sort says how the rows fall into groups.
struct Groups {
  const View<int32>& ends;
  // If it is not null, only the experts with rows get an end, and their ids go here. The rest of
  // the `length` entries are empty groups.
  int32* ids;
  int length;
};

// `expert_of(slot)` gives what LocalExperts::of does.
template <class ExpertOf>
struct Sorter {
  Shared& shared;
  ExpertOf expert_of;
  int slots, log2_warp_slots;

  WS_INLINE int blocks() const { return ws::max((slots - 1) / WARPS >> log2_warp_slots, 0) + 1; }

  WS_INLINE void count_all() const { count(0, slots); }

  WS_INLINE void write_histogram(const View<int32>& histograms) const {
    count_own();
    for (int expert = thread_index(); expert < EXPERTS; expert += THREADS) {
      int total = 0;
#pragma unroll
      for (int warp = 0; warp < WARPS; ++warp) total += shared.counts[1 + warp][expert];
      histograms.data[block_index() * EXPERTS + expert] = total;
    }
  }

  WS_INLINE void read_histograms(const View<int32>& histograms) const {
    for (int expert = thread_index(); expert < EXPERTS; expert += THREADS) {
      int before = 0, after = 0;
#pragma unroll 16
      for (int block = 0; block < blocks(); ++block) {
        const int count = histograms.data[block * EXPERTS + expert];
        before += block < block_index() ? count : 0;
        after += block > block_index() ? count : 0;
      }
      shared.counts[0][expert] = before;
      shared.counts[RANGES - 1][expert] = after;
    }
    count_own();
  }

  // Turns each count into the first row of that expert's slots in that range.
  WS_INLINE void find_starts(const Groups& groups) const {
    const int first = thread_index() * PER_THREAD, warp = thread_index() / WARP_SIZE;
    int totals[PER_THREAD] = {}, own_rows = 0, own_groups = 0;
#pragma unroll
    for (int i = 0; i < PER_THREAD; ++i) {
#pragma unroll
      for (int range = 0; range < RANGES; ++range)
        totals[i] += first + i < EXPERTS ? shared.counts[range][first + i] : 0;
      own_rows += totals[i];
      own_groups += totals[i] > 0;
    }
    int row = ws::inclusive_scan(own_rows), entry = ws::inclusive_scan(own_groups);
    if (lane_index() == WARP_SIZE - 1) {
      shared.rows[warp] = row;
      shared.groups[warp] = entry;
    }
    sync_block();
    row -= own_rows;
    entry -= own_groups;
    int all_rows = 0, all_groups = 0;
#pragma unroll
    for (int other = 0; other < WARPS; ++other) {
      all_rows += shared.rows[other];
      all_groups += shared.groups[other];
      row += other < warp ? shared.rows[other] : 0;
      entry += other < warp ? shared.groups[other] : 0;
    }

    const bool lists = block_index() == 0 && groups.ids;
#pragma unroll
    for (int i = 0; i < PER_THREAD && first + i < EXPERTS; ++i) {
#pragma unroll
      for (int range = 0; range < RANGES; ++range) {
        const int count = shared.counts[range][first + i];
        shared.counts[range][first + i] = row;
        row += count;
      }
      if (block_index() == 0 && !groups.ids) groups.ends(first + i) = row;
      if (lists && totals[i] > 0 && entry < groups.length) {
        groups.ends(entry) = row;
        groups.ids[entry++] = first + i;
      }
    }
    for (int i = all_groups + thread_index(); lists && i < groups.length; i += THREADS) {
      groups.ends(i) = all_rows;
      groups.ids[i] = 0;
    }
    sync_block();
  }

  // `sources` is null, or gets each row's token.
  WS_INLINE void place(const View<int32>& rows, int32* sources, int32* invalid_ids) const {
    const int warp = thread_index() / WARP_SIZE;
    int* const next_rows = shared.counts[warp + 1];
    const uint32 end = first_slot(warp + 1);
    for (uint32 first = first_slot(warp); first < end && first < slots; first += WARP_SIZE) {
      const uint32 slot = first + lane_index();
      const int id = slot < slots ? expert_of(slot) : -1;
      const bool is_valid = is_expert(id);
      const LaneMask alike = lanes_alike(is_valid ? id : EXPERTS);
      const int ahead = ws::popcount(alike & ((LaneMask(1) << lane_index()) - 1));
      const uint32 row = is_valid ? next_rows[id] + ahead : -1;
      if (slot < slots) rows(slot / TOP_K, slot % TOP_K) = row;
      if (sources && row < slots) sources[row] = slot / TOP_K;
      if (!is_valid && id != -1 && invalid_ids) ws::atomic_increment(invalid_ids);
      sync_warp();
      if (is_valid && ahead == 0) next_rows[id] += ws::popcount(alike);
      sync_warp();
    }
  }

  WS_INLINE uint32 first_slot(int warp) const {
    return static_cast<uint32>(block_index() * WARPS + warp) << log2_warp_slots;
  }

  WS_INLINE void count_own() const {
    count(first_slot(0), first_slot(WARPS) < slots ? first_slot(WARPS) : slots);
  }

  WS_INLINE void count(uint32 begin, uint32 end) const {
    // Ids that a thread has in flight.
    constexpr int BATCH = 8;
    for (uint32 first = begin + thread_index(); first < end; first += THREADS * BATCH) {
      int batch[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        batch[i] = first + i * THREADS < end ? expert_of(first + i * THREADS) : -1;
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const int range = ((first + i * THREADS) >> log2_warp_slots) - block_index() * WARPS + 1;
        if (is_expert(batch[i]))
          ws::atomic_increment_shared(&shared.counts[ws::clamp(range, 0, RANGES - 1)][batch[i]]);
      }
    }
    sync_block();
  }
};

// All of a block's part in a launch of the sort. The arguments are those of the templates.
template <class ExpertOf>
WS_INLINE void run(const Sorter<ExpertOf>& sorter, const View<int32>& histograms, bool only_counts,
                   const Groups& groups, const View<int32>& rows, int32* sources,
                   int32* invalid_ids) {
  if (only_counts) return sorter.write_histogram(histograms);
  if (histograms.data)
    sorter.read_histograms(histograms);
  else
    sorter.count_all();
  sorter.find_starts(groups);
  sorter.place(rows, sources, invalid_ids);
}

}  // namespace sorting
