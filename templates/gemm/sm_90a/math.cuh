// The math warpgroups on Hopper: they multiply each tile that arrives, finish it and store it.
#pragma once
#include "gemm/epilogue.cuh"
#include "gemm/sm_90a/main_loop.cuh"
#include "gemm/sm_90a/split_k.cuh"
#include "gemm/tma/store.cuh"

// The warpgroups issue their own products, and need nothing set up.
constexpr bool HAS_ISSUING_WARP = false;
WS_INLINE void issue_products(Shared&) {}
WS_INLINE void prepare_math(Shared&, bool) {}

template <class Link>
WS_INLINE void compute_tiles(Shared& shared, const Epilogue& epilogue, const Store& store,
                             Link& link) {
  const int warpgroup = from_lane(thread_index() / WARPGROUP_SIZE, 0);
  Ring ring;
  int exchange_parity = 0;
  for (Tile tile; receive_tile(shared, ring, tile);) {
    // A warpgroup whose rows are all padding multiplies too. Tiles then take equal times, so the
    // blocks that read the same weights stay in step and find them in the L2 cache.
    store.prepare(tile, link);
    epilogue.prepare(tile);
    Accumulator sums{warpgroup};
    multiply_tile(shared, ring, tile, sums);

    Finished share = gather_split(shared, sums, tile, exchange_parity);
    if (Finished::team_rows(tile, warpgroup) > 0) {
      epilogue.apply(share, tile, shared.row_maxima);
      store.write(share, tile, shared.staging, link);
    }
    // The lanes part ways while storing. Joining them here lets the assembler keep the ring's
    // position, and with it every operand descriptor, in uniform registers.
    sync_warp();
  }
  store.drain();
}
