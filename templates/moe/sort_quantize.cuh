// The first blocks sort. Any others quantise the tokens, which needs nothing of the sort.
#pragma once
#include "moe/scatter.cuh"
#include "moe/sort.cuh"

// A sorting block calls `make_ids` before it reads them.
// clang-format off
template <class MakeIds>
WS_INLINE void sort_and_quantize(MakeIds make_ids, {{references}}) {
  // clang-format on
  constexpr int EXPERTS = sorting::EXPERTS;
  __shared__ sorting::Shared shared;
  const LocalExperts<EXPERTS> local{expert_map, known_ids, first_expert, all_experts};
  const auto expert_of = [&](uint32 slot) {
    return local.of(read_index(&ids(slot / TOP_K, slot % TOP_K), ids_are_wide));
  };
  const sorting::Sorter<decltype(expert_of)> sorter{shared, expert_of, slots, log2_warp_slots};

  ws::pdl_launch_dependents();
  if (block_index() < sorter.blocks()) {
    shared.clear();
    ws::pdl_wait();
    clear_tile_counters(tile_counters);
    make_ids();
    sorting::run(sorter, histograms, only_counts, {ends, group_ids.data, ws::min(slots, EXPERTS)},
                 rows, sources.data, invalid_ids.data);
  } else if constexpr (is_fp8<Out>) {
    // Each THREADS threads take a chunk.
    constexpr int AT_ONCE = sorting::THREADS / THREADS;
    ws::pdl_wait();
    for (int64 item = (block_index() - sorter.blocks()) * AT_ONCE + thread_index() / THREADS;
         item < int64{tokens} * CHUNKS; item += (block_count() - sorter.blocks()) * AT_ONCE) {
      const TokenVector vector(item, x, x_scales, scale_is_given ? out_scales.data : nullptr);
      vector.write(vector.token, out, out_rows, out_scales, scale_is_given);
    }
  }
}
