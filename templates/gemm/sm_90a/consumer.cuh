// The consumer warpgroups on Hopper: they multiply each tile that arrives, finish it and store it.
#pragma once
#include "gemm/epilogue.cuh"
#include "gemm/sm_90a/main_loop.cuh"
#include "gemm/sm_90a/split_k.cuh"
#include "gemm/tma/store.cuh"

// The warpgroups issue their own MMAs, and need nothing set up.
constexpr bool HAS_ISSUING_WARP = false;
WS_INLINE void issue_mmas(Shared&) {}
WS_INLINE void prepare_consumers(Shared&, bool) {}

// With `may_skip`, a warpgroup whose rows are all padding does not multiply. Groups with a static
// schedule need tiles of equal times, or the blocks that read the same weights drift apart.
template <class Hooks>
WS_INLINE void consume_tiles(Shared& shared, const Epilogue& epilogue, const Store& store,
                             Hooks& hooks, bool may_skip) {
  const int warpgroup = ws::shuffle(thread_index() / WARPGROUP_SIZE, 0);
  PipelineState pipeline;
  int exchange_phase = 0;
  for (Tile tile; receive_tile(shared, pipeline, tile);) {
    store.prepare(tile, hooks);
    if (!SWAPPED && CONSUMER_GROUPS > 1 && may_skip && Finished::team_rows(tile, warpgroup) <= 0) {
      skip_tile(shared, pipeline);
      continue;
    }
    epilogue.prepare(Finished{warpgroup}, tile, hooks);
    Accumulator acc{warpgroup};
    multiply_tile(shared, pipeline, tile, acc);

    Finished share = gather_split(shared, acc, tile, exchange_phase);
    if (Finished::team_rows(tile, warpgroup) > 0) {
      epilogue.apply(share, tile, shared.row_maxima, hooks);
      store.write(share, tile, shared.staging, hooks);
    }
    // The lanes part ways while storing. Joining them here lets the assembler keep the pipeline's
    // position, and with it every operand descriptor, in uniform registers.
    sync_warp();
  }
  store.drain();
}
