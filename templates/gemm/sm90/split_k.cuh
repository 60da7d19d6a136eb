// Adds up a tile whose depth was split over a cluster. Each block lays its sums over its drained
// stages; then each finishing block reads a share of the rows from all of them, in rank order, so
// the result has the same bits on every run and needs no workspace.
#pragma once
#include "gemm/sm90/pipeline.cuh"

static_assert(SPLIT_K == 1 || (SWAPPED && PAIR == Pair::none), "only a swapped tile can be split");
static_assert(SPLIT_K == 1 || Accumulator::SIZE * MATH_THREADS * 4 <= sizeof(Shared::stages),
              "the stages are too small to carry the tile's sums");

// The loader must not refill the stages until every block has read them.
WS_INLINE void stay_out_of_exchange() {
  for (int meeting = 0; meeting < 2; ++meeting) {
    cluster_arrive_relaxed();
    cluster_wait();
  }
  fence_copy_engine();
}

// This block's share of the rows, summed over the split. `tile` is narrowed to it.
template <class Sums>
WS_INLINE Finished gather_split(Shared& shared, Sums& sums, Tile& tile) {
  if constexpr (SPLIT_K == 1) return sums;

  using Quad = Vector<float, 4>;
  constexpr int QUADS_PER_SLAB = Accumulator::WIDE / 8;
  constexpr int SHARE = Finished::WIDE / 8;
  Quad* const quads = reinterpret_cast<Quad*>(shared.stages) + thread_index();

  // The other warpgroup may still be multiplying the last stage.
  sums.sync_team();
#pragma unroll
  for (int i = 0; i < Accumulator::SIZE / 4; ++i) {
    const float* four = &sums.values[4 * i];
    quads[i * MATH_THREADS] = {four[0], four[1], four[2], four[3]};
  }
  cluster_arrive();
  cluster_wait();

  const int skipped = rank_in_cluster() * Finished::TEAM_ROWS;
  tile.first_row += skipped;
  tile.rows -= skipped;
  Finished share{sums.warpgroup};
  if (tile.rows > 0) {
#pragma unroll
    for (int rank = 0; rank < SPLIT_K; ++rank) {
      const uint32 first = address_in_block(quads + rank_in_cluster() * SHARE * MATH_THREADS, rank);
#pragma unroll
      for (int i = 0; i < Finished::SIZE / 4; ++i) {
        const int quad = i / SHARE * QUADS_PER_SLAB + i % SHARE;
        const Quad part = load_from_cluster(first + quad * MATH_THREADS * sizeof(Quad));
#pragma unroll
        for (int e = 0; e < 4; ++e) share.values[4 * i + e] += part.at[e];
      }
    }
  }

  cluster_arrive();
  tile.rows = lesser(tile.rows, Finished::TEAM_ROWS);
  return share;
}

// Follows gather_split. The wait is left until here so that the epilogue hides it.
WS_INLINE void leave_exchange() { cluster_wait(); }
