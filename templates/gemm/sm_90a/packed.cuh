// The consumer warpgroups' loop for packed weights. They are the instruction's M-side operand,
// which may come from registers, so they are decoded there and never go back to shared memory.
#pragma once
#include "gemm/tma/pipeline.cuh"

static_assert(!IS_PACKED || (SWAPPED && wgmma::COLUMNS == TILE_M),
              "packed weights need a swapped tile that is one instruction wide");

// A thread's weights of one slice of a stage.
template <class Format>
struct StageCodes {
  using Codes = typename Format::Codes;
  static constexpr int MMA_TILES = Accumulator::MMA_TILES;
  static constexpr int ATOMS = SHARES_MMA_TILE ? MATRICES : MMA_TILES;
  Codes atoms[ATOMS];

  // `warp` counts within the warpgroup.
  WS_INLINE StageCodes(const Stage& stage, int warpgroup, int warp, int slice = 0) {
    constexpr int PER_MATRIX = ceil_div(ATOMS, MATRICES),
                  MMA_TILE_ATOMS = wgmma::ROWS / packed::ATOM_ROWS;
    const int own = SHARES_MMA_TILE ? warp / 2 : warpgroup * PER_MATRIX * MMA_TILE_ATOMS + warp;
#pragma unroll
    for (int i = 0; i < ATOMS; ++i)
      atoms[i] = Codes::of(
          stage.atoms<Format>(i / PER_MATRIX, slice)[own + i % PER_MATRIX * MMA_TILE_ATOMS]);
  }

  // The vote shows the assembler that the warp branches as one.
  WS_INLINE bool have_fast_path() const {
    bool own = true;
#pragma unroll
    for (int i = 0; i < ATOMS; ++i) own &= atoms[i].has_fast_path();
    return ws::ballot(!own) == 0;
  }

  // Words from `first` on, MMA tile by MMA tile. A shared MMA tile takes the HALF-th eight rows of
  // two atoms.
  template <bool IS_FAST, int HALF, int COUNT>
  WS_INLINE void decode(packed::Operand (&operands)[COUNT], int first) const {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const auto of = [word = first + i / MMA_TILES](const Codes& codes) {
        return IS_FAST ? codes.decode_fast(word) : codes.decode(word);
      };
      operands[i] = of(atoms[i % MMA_TILES]);
      if constexpr (SHARES_MMA_TILE) {
        const packed::Operand gate = operands[i], up = of(atoms[ATOMS - 1]);
        operands[i] = {gate.pairs[HALF], up.pairs[HALF], gate.pairs[2 + HALF], up.pairs[2 + HALF]};
      }
    }
  }
};

// `release(stage)` hands a stage back. `tokens` is where they lie in the first one.
template <class Format, class Choice, class Accumulators, class Release>
WS_INLINE void decode_and_multiply(Shared& shared, PipelineState& pipeline, wgmma::Operand tokens,
                                   int rows, Accumulators& acc, Release release) {
  constexpr int MMA_TILES = Accumulators::MMA_TILES;
  // A batch is half a stage. The next is decoded while it is multiplied.
  constexpr int BATCH = packed::LANE_WORDS / 2;
  const int warp = thread_index() % WARPGROUP_SIZE / WARP_SIZE;
  const bool takes_second_half = SHARES_MMA_TILE && ws::ballot(warp % 2 == 1) != 0;

  const KBlocks k_blocks;
  uint32 previous = 0;
#pragma unroll 1
  for (int k_block = k_blocks.first; k_block < k_blocks.end; ++k_block, pipeline.advance()) {
    const wgmma::Operand n_side = {tokens.sixteenths +
                                   pipeline.stage * static_cast<uint32>(sizeof(Stage) / 16)};
    shared.full[pipeline.stage].wait(pipeline.phase);
    const StageCodes<Format> codes(shared.stages[pipeline.stage], acc.warpgroup, warp);
    const bool is_fast = codes.have_fast_path();

#pragma unroll
    for (int first = 0; first < packed::LANE_WORDS; first += BATCH) {
      packed::Operand operands[BATCH * MMA_TILES];
      if (takes_second_half)
        is_fast ? codes.template decode<true, 1>(operands, first)
                : codes.template decode<false, 1>(operands, first);
      else
        is_fast ? codes.template decode<true, 0>(operands, first)
                : codes.template decode<false, 0>(operands, first);
      Choice::choose(rows, [&](auto width) {
        wgmma::fence();
#pragma unroll
        for (int i = 0; i < BATCH * MMA_TILES; ++i)
          wgmma::multiply(acc.template part<width.COLUMNS>(i % MMA_TILES), operands[i].pairs,
                          n_side + (first + i / MMA_TILES) * wgmma::MMA_K_BYTES);
        wgmma::commit();
      });
      wgmma::await_older();
      if (first == 0 && k_block > k_blocks.first) release(previous);
    }
    previous = pipeline.stage;
  }
#pragma unroll
  for (int mma_tile = 0; mma_tile < MMA_TILES; ++mma_tile)
    wgmma::await(acc.template part<Choice::COLUMNS>(mma_tile));
  release(previous);
}
