// Adds up a tile whose K was split over a cluster. The first block receives the others' sums, and
// adds them in rank order. The result has the same bits on every run and needs no workspace.
#pragma once
#include "gemm/tma/pipeline.cuh"

// The producers run on, as the sums have a place of their own.
WS_INLINE void stay_out_of_exchange() {}

// Whether this block finishes the tile. `phase` counts its tiles.
WS_INLINE bool gather_split(LoopState& loop, Finished& acc, int phase) {
  constexpr int QUADS = MATRICES * Finished::COUNT / 4;
  const auto own_quad = [&](int i) {
    return &acc.values[4 * i / Finished::COUNT][4 * i % Finished::COUNT];
  };
  Vector<float, 4>* const inbox = loop.inbox + thread_index();
  if (rank_in_cluster() > 0) {
    loop.inbox_read.wait(phase ^ 1);
    const uint32 slot =
        address_in_block(inbox + (rank_in_cluster() - 1) * QUADS * CONSUMER_THREADS, 0);
#pragma unroll
    for (int i = 0; i < QUADS; ++i)
      send_to_block(slot + i * CONSUMER_THREADS * sizeof(*inbox), own_quad(i),
                    address_in_block(&loop.received, 0));
    return false;
  }

  if (thread_index() == 0) loop.received.arrive_expecting(sizeof(loop.inbox));
  loop.received.wait(phase);
#pragma unroll
  for (int i = 0; i < (SPLIT_K - 1) * QUADS; ++i) {
    const Vector<float, 4> part = inbox[i * CONSUMER_THREADS];
#pragma unroll
    for (int e = 0; e < 4; ++e) own_quad(i % QUADS)[e] += part.at[e];
  }
  sync_warp();
  if (lane_index() > 0 && lane_index() < SPLIT_K) loop.inbox_read.arrive_in_block(lane_index());
  sync_warp();
  return true;
}
