// The warp that issues the MMAs. In the second block of a pair it only tells the first when they
// can start.
//
// A round fills one buffer of tensor memory. It is a whole tile, unless scales force out each
// k-block's sums.
#pragma once
#include "gemm/sm_100a/code_scales.cuh"

using Buffers = PipelineStateOf<BUFFERS>;
static_assert(tcgen05::BLOCKS == 1 || STAGES <= LoopState::FORWARDED, "each stage needs a barrier");

// Starts a k-block's MMAs. Scales have one place, as their copies keep their order with the MMAs.
WS_INLINE void start_stage(Stage& stage, uint32 memory, int buffer, bool starts_round) {
  const uint32 room = tcgen05::address(memory, 0, BUFFERS * BUFFER_COLUMNS);
  constexpr int PANEL = tcgen05::ScalePanel::COLUMNS;
#pragma unroll
  for (int i = 0; i < SCALE_COLUMNS / PANEL; ++i)
    tcgen05::copy_scales(room + i * PANEL,
                         reinterpret_cast<const tcgen05::ScalePanel*>(stage.scales().panels)[i]);

#pragma unroll
  for (int i = 0; i < STEPS * (SWAPPED ? MATRICES : 1); ++i) {
    const int step = i % STEPS, matrix = i / STEPS;
    const uint32 acc = tcgen05::address(memory, 0, buffer * BUFFER_COLUMNS + matrix * SIDE);
    const uint32 set = room + step % PANEL_SETS * Panels::COLUMNS;
    const tcgen05::Scaled tokens{stage.tokens_operand(step), set, false},
        weights{stage.weights_operand(matrix * TILE_N, step), set + (1 + matrix) * PANEL,
                PADS_CODES};
    const tcgen05::Scaled &a = SWAPPED ? weights : tokens, &b = SWAPPED ? tokens : weights;
    const bool accumulates = !starts_round || step > 0;
    if constexpr (TAKES_FP4)
      tcgen05::multiply_nvfp4(acc, a, b, accumulates);
    else if constexpr (IS_BLOCK_SCALED)
      tcgen05::multiply_mx(acc, a, b, step, accumulates);
    else
      tcgen05::multiply(acc, a.descriptor, b.descriptor, accumulates);
  }
}

// One thread issues. The rest of its warp stays only to lay out scales.
WS_INLINE void issue_mmas(Shared& shared) {
  const bool issues = elected(), leads = tcgen05::BLOCKS == 1 || rank_in_cluster() == 0;
  if (!issues && !IS_BLOCK_SCALED) return;
  LoopState& loop = shared.loop;
  const KBlocks k_blocks;
  PipelineState pipeline;
  Buffers buffers;
  for (;;) {
    shared.full[pipeline.stage].wait(pipeline.phase);
    const Tile tile = shared.metadata[pipeline.stage].tile;
    if (issues) {
      loop.drained[buffers.stage].wait(buffers.phase ^ 1);
      loop.tiles[buffers.stage] = tile;
    }
    if (tile.rows < 0) break;

#pragma unroll 1
    for (int k_block = k_blocks.first; k_block < k_blocks.end; ++k_block, pipeline.advance()) {
      Stage& stage = shared.stages[pipeline.stage];
      shared.full[pipeline.stage].wait(pipeline.phase);
      if constexpr (IS_BLOCK_SCALED)
        fill_panels(stage.scales(), shared.metadata[pipeline.stage], scales_before(tile));
      if (!issues) continue;

      const bool ends_round = PROMOTES || k_block + 1 == k_blocks.end;
      if constexpr (PROMOTES) loop.drained[buffers.stage].wait(buffers.phase ^ 1);
      if (leads) {
        if constexpr (tcgen05::BLOCKS == 2) loop.forwarded[pipeline.stage].wait(pipeline.phase);
        tcgen05::after_sync();
        start_stage(stage, loop.memory, buffers.stage, PROMOTES || k_block == k_blocks.first);
        tcgen05::commit(shared.empty[pipeline.stage]);
        if (ends_round) tcgen05::commit(loop.filled[buffers.stage]);
      } else {
        loop.forwarded[pipeline.stage].arrive_in_block(0);
      }
      if (!ends_round) continue;
      loop.filled[buffers.stage].arrive();
      buffers.advance();
    }
  }
  if (!issues) return;
  loop.filled[buffers.stage].arrive();
  loop.filled[buffers.stage].arrive();
}
