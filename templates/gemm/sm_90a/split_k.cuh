// Adds up a tile whose K was split over a cluster. Each finishing block receives a share of the
// rows from each other block, into its drained stages, and adds all in rank order. The result has
// the same bits on every run and needs no workspace.
#pragma once
#include "gemm/tma/pipeline.cuh"

constexpr int SHARE_BYTES = Finished::SIZE * CONSUMER_THREADS * sizeof(float);

static_assert(SPLIT_K == 1 || (SWAPPED && PAIR == Pair::none), "only a swapped tile can be split");
static_assert(SPLIT_K == 1 || SPLIT_K * SHARE_BYTES <= sizeof(Shared::stages),
              "the stages are too small to carry the tile's accumulators");

// The producers' part: they must not refill the stages until the accumulators in them have been
// read.
WS_INLINE void stay_out_of_exchange() {
  cluster_arrive();
  cluster_wait();
  sync_threads<CONSUMER_THREADS + PRODUCER_WARPS * WARP_SIZE>(STAGES_READ);
  fence_copy_engine();
}

// This block's share of the rows, summed over the split. `tile` is narrowed to it. `phase` is
// that of the block's receiving barrier.
template <class Accumulators>
WS_INLINE Finished gather_split(Shared& shared, Accumulators& acc, Tile& tile, int& phase) {
  if constexpr (SPLIT_K == 1) {
    return acc;
  } else {
    // A quad is four accumulators of one thread: two channels of two rows.
    using Quad = Vector<float, 4>;
    constexpr int QUADS = Finished::SIZE / 4;
    constexpr int PER_MMA_TILE = Finished::N_SIDE / 8;
    Quad* const inbox = reinterpret_cast<Quad*>(shared.stages) + thread_index();

    // Past this, no block of the cluster is multiplying from its stages.
    cluster_arrive();
    cluster_wait();
#pragma unroll
    for (int finisher = 0; finisher < FINISHERS; ++finisher) {
      if (finisher * Finished::TEAM_ROWS >= tile.rows) break;
      const uint32 slot =
          address_in_block(inbox + rank_in_cluster() * QUADS * CONSUMER_THREADS, finisher);
      const uint32 barrier = address_in_block(&shared.loop.received, finisher);
#pragma unroll
      for (int i = 0; i < QUADS; ++i) {
        const int quad =
            (i / PER_MMA_TILE * FINISHERS + finisher) * PER_MMA_TILE + i % PER_MMA_TILE;
        const float* const four = &acc.values[4 * quad];
        // A thread reads back only its own place, so its own share need not cross the cluster.
        if (finisher == rank_in_cluster())
          inbox[(finisher * QUADS + i) * CONSUMER_THREADS] = {four[0], four[1], four[2], four[3]};
        else
          send_to_block(slot + i * CONSUMER_THREADS * sizeof(Quad), four, barrier);
      }
    }

    const int skipped = rank_in_cluster() * Finished::TEAM_ROWS;
    tile.first_row += skipped;
    tile.rows = ws::min(tile.rows - skipped, Finished::TEAM_ROWS);
    Finished share{acc.warpgroup};
    if (tile.rows > 0) {
      if (thread_index() == 0) shared.loop.received.arrive_expecting((SPLIT_K - 1) * SHARE_BYTES);
      shared.loop.received.wait(phase);
      phase ^= 1;
#pragma unroll
      for (int i = 0; i < SPLIT_K * QUADS; ++i) {
        const Quad part = inbox[i * CONSUMER_THREADS];
#pragma unroll
        for (int e = 0; e < 4; ++e) share.values[i % QUADS * 4 + e] += part.at[e];
      }
    }
    arrive_at<CONSUMER_THREADS + PRODUCER_WARPS * WARP_SIZE>(STAGES_READ);
    return share;
  }
}
