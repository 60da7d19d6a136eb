// The tcgen05 main loop:
//
//   the issuing warp     multiplies into tensor memory            issuer.cuh, stage.cuh
//                        with the scales that it lays out         code_scales.cuh
//   the consumer warps   read the sums from there                 fragment.cuh
//                        add up a split K, finish and store them  split_k.cuh
#pragma once
#include "gemm/epilogue.cuh"
#include "gemm/sm_100a/issuer.cuh"
#include "gemm/sm_100a/split_k.cuh"
#include "gemm/tma/store.cuh"

// The warp after the producers issues the MMAs.
constexpr bool HAS_ISSUING_WARP = true;

// Called by the first consumer warp, before the block synchronises.
WS_INLINE void prepare_consumers(Shared& shared, bool is_last_gemm) {
  tcgen05::allocate(shared.loop.memory);
  if (is_last_gemm) tcgen05::stop_allocating();
  tcgen05::before_sync();
}

WS_INLINE void release(Barrier& barrier) {
  sync_warp();
  if (lane_index() == 0) barrier.arrive();
}

// Reads one buffer into `acc`, or adds it by the scales of the stage that it came from.
WS_INLINE void drain_round(Shared& shared, const PipelineState& pipeline, const Buffers& buffers,
                           const Tile& tile, Finished& acc) {
  constexpr int BATCH = ws::min(Finished::PER_PASS % 16 == 0 ? 16 : 8, Finished::COUNT);
  const StageMetadata& metadata = shared.metadata[pipeline.stage];
  if constexpr (PROMOTES) shared.full[pipeline.stage].wait(pipeline.phase);
  const float* const row_scales = metadata.a_scales + scales_before(tile) + acc.row(0);
  shared.loop.filled[buffers.stage].wait(buffers.phase);
  tcgen05::after_sync();

  const uint32 first = tcgen05::address(shared.loop.memory, acc.lane() - lane_index(),
                                        buffers.stage * BUFFER_COLUMNS);
#pragma unroll
  for (int i = 0; i < MATRICES * Finished::COUNT; i += BATCH) {
    const int matrix = i / Finished::COUNT, start = i % Finished::COUNT;
    float partial[BATCH], scales[BATCH];
    tcgen05::load(partial, first + matrix * SIDE + acc.along_side(start));
    const float* const column_scales = metadata.b_scales + matrix * RUNS + acc.column(start) / RUN;
#pragma unroll
    for (int j = 0; PROMOTES && j < BATCH; ++j)
      scales[j] = (A_SCALES == Scales::block ? row_scales[acc.row_offset(start + j)] : 1.0f) *
                  (B_BLOCK_ROWS > 0 ? column_scales[RUN == 1 && !SWAPPED ? j : 0] : 1.0f);
    tcgen05::await_loads(partial);
#pragma unroll
    for (int j = 0; j < BATCH; ++j) {
      float& sum = acc.values[matrix][start + j];
      sum = PROMOTES ? ws::fma(scales[j], partial[j], sum) : partial[j];
    }
  }
  tcgen05::before_sync();
  release(shared.loop.drained[buffers.stage]);
  if constexpr (PROMOTES) release(shared.empty[pipeline.stage]);
}

template <class Hooks>
WS_INLINE void consume_tiles(Shared& shared, const Epilogue& epilogue, const Store& store,
                             Hooks& hooks, bool) {
  const int warpgroup = ws::shuffle(thread_index() / WARPGROUP_SIZE, 0);
  const KBlocks k_blocks;
  PipelineState pipeline;
  Buffers buffers;
  for (int phase = 0;; phase ^= 1) {
    shared.loop.filled[buffers.stage].wait(buffers.phase);
    const Tile tile = shared.loop.tiles[buffers.stage];
    if (tile.rows < 0) break;
    store.prepare(tile, hooks);
    epilogue.prepare(Finished{warpgroup}, tile, hooks);
    Finished acc{warpgroup};
#pragma unroll 1
    for (int round = 0; round < (PROMOTES ? k_blocks.end - k_blocks.first : 1); ++round) {
      drain_round(shared, pipeline, buffers, tile, acc);
      pipeline.advance();
      buffers.advance();
    }
    sync_warp();
    // The second block of a pair can lie past the last row.
    if (SPLIT_K > 1 ? !gather_split(shared.loop, acc, phase) : tile.rows == 0) continue;
    // Addresses that were worked out before the first tile would spill.
    acc.warpgroup = fresh(warpgroup);
    epilogue.apply(acc, tile, shared.row_maxima, hooks);
    store.write(acc, tile, shared.staging, hooks);
    sync_warp();
  }
  store.drain();

  sync_threads<CONSUMER_THREADS>(1);
  if (thread_index() >= WARP_SIZE) return;
  if constexpr (tcgen05::BLOCKS == 2) {
    if (lane_index() == 0) shared.loop.peer_ended.arrive_in_block(1 - rank_in_cluster());
    shared.loop.peer_ended.wait(0);
    sync_warp();
  }
  tcgen05::after_sync();
  tcgen05::release(shared.loop.memory);
}
