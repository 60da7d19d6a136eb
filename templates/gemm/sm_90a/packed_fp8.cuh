// The consumer warpgroups' loop for packed weights that decode to FP8. As for any FP8, the tensor
// cores add up at most one stage, which is then scaled and added in FP32. While one warpgroup adds
// and decodes its next MMA tile, the other has the tensor cores. A tile is decoded whole, as a
// fence between its instructions would make each wait for the one before.
#pragma once
#include "gemm/sm_90a/packed.cuh"

// A thread's weights of one MMA tile of a stage, before and after decoding.
template <class Format>
struct TileCodes {
  static constexpr int STEPS = BLOCK_K / packed::FP8_STEP_K, SLICE_STEPS = STEPS / STAGE_SLICES;
  // So many steps share a scale.
  static constexpr int SUMMED_STEPS = Format::Codes::SCALE_K / packed::FP8_STEP_K;

  typename Format::Codes slices[STAGE_SLICES];
  packed::Operand operands[STEPS];

  WS_INLINE void read(const Stage& stage, int warpgroup, int mma_tile) {
    const int warp = thread_index() % WARPGROUP_SIZE / WARP_SIZE;
#pragma unroll
    for (int i = 0; i < STAGE_SLICES; ++i)
      slices[i] = StageCodes<Format>(stage, warpgroup, warp, i).atoms[mma_tile];
  }

  WS_INLINE void decode(int first, int count) {
#pragma unroll
    for (int step = first; step < first + count; ++step)
      operands[step] = slices[step / SLICE_STEPS].decode(step % SLICE_STEPS);
  }

  WS_INLINE float scale(int step, int half) const {
    return slices[step / SLICE_STEPS].scale(step % SLICE_STEPS, half);
  }
};

// Multiplies the first WIDTH rows. `first_row` is the place of the thread's first row among a
// stage's scales.
template <class Format, int WIDTH, class Accumulators, class Release>
WS_INLINE void decode_and_promote(Shared& shared, PipelineState& pipeline, wgmma::Operand tokens,
                                  uint32 first_row, Accumulators& acc, Release release) {
  static_assert(!SHARES_MMA_TILE || !is_fp8<typename Format::Decoded>,
                "weights that decode to FP8 need tiles of 64 channels or more");
  using Weights = TileCodes<Format>;
  constexpr int MMA_TILES = Accumulators::MMA_TILES, SUMMED_STEPS = Weights::SUMMED_STEPS;

  const KBlocks k_blocks;
  wgmma::AccumulatorsOf<WIDTH> partial;
  Weights next;
  shared.full[pipeline.stage].wait(pipeline.phase);
  next.read(shared.stages[pipeline.stage], acc.warpgroup, 0);
  next.decode(0, Weights::STEPS);
#pragma unroll 1
  for (int k_block = k_blocks.first; k_block < k_blocks.end; ++k_block) {
    const uint32 stage = pipeline.stage;
    const wgmma::Operand n_side = {tokens.sixteenths +
                                   stage * static_cast<uint32>(sizeof(Stage) / 16)};
    float row_scales[WIDTH / 4];

#pragma unroll
    for (int mma_tile = 0; mma_tile < MMA_TILES; ++mma_tile) {
      const Weights weights = next;
      const bool is_last = mma_tile == MMA_TILES - 1;
#pragma unroll
      for (int first = 0; first < Weights::STEPS; first += SUMMED_STEPS) {
        const bool ends_stage = is_last && first + SUMMED_STEPS == Weights::STEPS;
        wgmma::fence();
#pragma unroll
        for (int step = first; step < first + SUMMED_STEPS; ++step)
          wgmma::multiply(partial, weights.operands[step].pairs, n_side + step * wgmma::MMA_K_BYTES,
                          step > first);
        wgmma::commit();

        if (first == 0) {
          // The last k-block decodes its own weights again, which needs no branch.
          if (is_last && k_block + 1 < k_blocks.end) pipeline.advance();
          if (is_last) shared.full[pipeline.stage].wait(pipeline.phase);
          next.read(shared.stages[pipeline.stage], acc.warpgroup, (mma_tile + 1) % MMA_TILES);
        }
        if (first == 0 && mma_tile == 0) {
          const float* const own = shared.metadata[stage].a_scales + first_row;
#pragma unroll
          for (int r = 0; r < WIDTH / 4; ++r)
            row_scales[r] = A_SCALES == Scales::block ? own[Accumulators::row_offset(r)] : 1.0f;
        }
        wgmma::await(partial);
        if (ends_stage) release(stage);
        next.decode(first, SUMMED_STEPS);

#pragma unroll
        for (int i = 0; i < WIDTH / 2; ++i) {
          const int index = mma_tile * wgmma::COLUMNS / 2 + i;
          const auto at = Accumulators::place_of(index);
          acc.values[index] = ws::fma(weights.scale(first, at.c % 2) * partial[i], row_scales[at.r],
                                      acc.values[index]);
        }
      }
    }
  }
  pipeline.advance();
}
