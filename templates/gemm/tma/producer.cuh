// The producer warp that fills the stages by TMA.
#pragma once
#include "gemm/tma/gather.cuh"

// All lanes of a warp run a producer together. A load that `is_early` comes before pdl_wait, which
// it must call before it reads any rows.
struct OperandProducer {
  const TensorMap& a;
  const TensorMap& b;
  const TensorMap& up;
  // Whether the L2 cache should drop the weights first.
  bool streams_weights;
  // Of the box of `a`, or of both of a pair's.
  int box_rows;
  Sources sources;

  WS_INLINE void prefetch_maps() const {
    if (!elected()) return;
    if constexpr (!GATHERED) prefetch_map(a);
    prefetch_map(b);
    if constexpr (GATED) prefetch_map(up);
  }

  // Keeps the memory busy while a tile's rows are on their way. More would delay the rows.
  WS_INLINE void prefetch_weights(const Tile& tile) const {
    if (!IS_PACKED && elected()) {
#pragma unroll 1
      for (int k_block = 0; k_block < ws::min(K_BLOCKS, 3); ++k_block) {
        const Coordinates at = weights_at(tile.group, tile.first_column, k_block);
        prefetch_box(b, at);
        if constexpr (GATED) prefetch_box(up, at);
      }
    }
    sync_warp();
  }

  // Weights are not prefetched into L2 ahead of these loads. On Hopper that slows grouped GEMMs by
  // a fifth. It slows most dense ones too, whether it is done under the previous kernel or by the
  // tiles of a column in turn.
  WS_INLINE void load(Shared& shared, PipelineState& pipeline, const Tile& tile,
                      bool is_early) const {
    if constexpr (ALL_WARPS_GATHER)
      load_and_gather(shared, pipeline, tile);
    else
      load_by_one_lane(shared, pipeline, tile, is_early);
  }

  static WS_INLINE void announce_end(Shared& shared, const PipelineState& pipeline) {
    shared.empty[pipeline.stage].wait(pipeline.phase ^ 1);
    SharedGather::announce_end(shared.full[pipeline.stage]);
    if (!elected()) return;
    shared.metadata[pipeline.stage].tile.rows = -1;
    shared.full[pipeline.stage].arrive();
  }

 private:
  static_assert(PAIR != Pair::share_a || ROW_STEP % 16 == 0,
                "half a shared tile is 8 rows or more");

  WS_INLINE void load_by_one_lane(Shared& shared, PipelineState& pipeline, const Tile& tile,
                                  bool is_early) const {
    const KBlocks k_blocks;
    shared.empty[pipeline.stage].wait(pipeline.phase ^ 1);
    if (elected()) {
      shared.metadata[pipeline.stage].tile = tile;
      // An early tile is the first, so all the stages are free for its weights.
      int first_late = k_blocks.first;
      if (is_early) {
#pragma unroll 1
        for (int i = 0; i < STAGES && first_late < k_blocks.end; ++i)
          start_stage(shared.stages[i], tile, first_late++, shared.full[i]);
        ws::pdl_wait();
      }
      PipelineState own = pipeline;
#pragma unroll 1
      for (int k_block = k_blocks.first; k_block < k_blocks.end; ++k_block, own.advance()) {
        Stage& stage = shared.stages[own.stage];
        Barrier& full = shared.full[own.stage];
        if (!is_early || k_block >= first_late) {
          shared.empty[own.stage].wait(own.phase ^ 1);
          start_stage(stage, tile, k_block, full);
        }
        if constexpr (!GATHERED)
          load_rows<PAIR == Pair::share_a>(stage.a, rows_of_a(), a,
                                           {k_block * MAP_K, tile.first_row, tile.batch()}, full);
      }
    }
    sync_warp();
    pipeline.advance_by(k_blocks.end - k_blocks.first);
  }

  WS_INLINE void load_and_gather(Shared& shared, PipelineState& pipeline, const Tile& tile) const {
    const KBlocks k_blocks;
    SharedGather rows(sources, tile);
#pragma unroll 1
    for (int k_block = k_blocks.first; k_block < k_blocks.end; ++k_block, pipeline.advance()) {
      shared.empty[pipeline.stage].wait(pipeline.phase ^ 1);
      if (elected()) {
        if (k_block == k_blocks.first) shared.metadata[pipeline.stage].tile = tile;
        start_stage(shared.stages[pipeline.stage], tile, k_block, shared.full[pipeline.stage]);
      }
      sync_warp();
      rows.copy(sources, shared, pipeline.stage, k_block);
    }
  }

  WS_INLINE int rows_of_a() const { return GATHERED ? 0 : box_rows; }

  // Announces all the stage's tensor copies, and starts those of the weights.
  WS_INLINE void start_stage(Stage& stage, const Tile& tile, int k_block, Barrier& full) const {
    full.arrive_expecting(rows_of_a() * ROW_BYTES + WEIGHT_COPY_BYTES);
    // Even the hint to keep them as usual would slow the reading of weights.
    if (streams_weights)
      load_weights(stage, b, up, tile, k_block, full, CachePolicy::evict_first());
    else
      load_weights(stage, b, up, tile, k_block, full);
  }
};
