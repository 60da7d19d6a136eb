// The scales that the instruction applies. A producer warp brings those of packed weights and of
// NVFP4 tokens, and the issuing warp lays all out in panels.
#pragma once
#include "gemm/tma/pipeline.cuh"

struct CodeScaleProducer {
  // Their strides count bytes.
  const View<const uint8>& b;
  const View<const uint8>& up;
  const View<const uint8>& of_tokens;

  WS_INLINE void prefetch_weights(const Tile&) const {}

  // What lies past N or K comes as zeros.
  WS_INLINE void load(Shared& shared, PipelineState& pipeline, const Tile& tile, bool) const {
    constexpr int PER_ATOM = sizeof(PackedAtom::scales) / 16, PER_MATRIX = TILE_ATOMS * PER_ATOM;
    const KBlocks k_blocks;
#pragma unroll 1
    for (int k_block = k_blocks.first; k_block < k_blocks.end; ++k_block, pipeline.advance()) {
      StageScales& to = shared.stages[pipeline.stage].scales();
      shared.empty[pipeline.stage].wait(pipeline.phase ^ 1);
#pragma unroll 1
      for (uint32 i = lane_index(); i < STAGE_SLICES * MATRICES * PER_MATRIX; i += WARP_SIZE) {
        const int slice = k_block * STAGE_SLICES + i / PER_MATRIX / MATRICES;
        const int index = tile.first_column / packed::ATOM_ROWS + i % PER_MATRIX / PER_ATOM;
        const bool exists = slice < PACKED_SLICES && index < ceil_div(N, packed::ATOM_ROWS);
        const uint8* const atoms =
            i / PER_MATRIX % MATRICES == 0 ? b.row(tile.group, slice) : up.row(tile.group, slice);
        copy_vector_async(
            shared_address(to.of_codes) + 16 * i,
            reinterpret_cast<const PackedAtom*>(atoms)[index].scales[0] + i % PER_ATOM * 16,
            exists ? 16 : 0);
      }
#pragma unroll 1
      for (int row = lane_index(); TAKES_FP4 && row < tile.rows; row += WARP_SIZE)
        copy_vector_async(shared_address(&to.of_tokens[row]),
                          of_tokens.row(tile.batch(), tile.first_row + row) + 16 * k_block, 16);
      shared.full[pipeline.stage].arrive_after_copies();
    }
  }

  static WS_INLINE void announce_end(Shared& shared, const PipelineState& pipeline) {
    shared.empty[pipeline.stage].wait(pipeline.phase ^ 1);
    shared.full[pipeline.stage].arrive();
  }
};

// `word(row)` for the rows from `first` on. Those from `end` on repeat the last.
template <class Word>
WS_INLINE void fill_panel(tcgen05::ScalePanel& panel, int first, int end, Word word) {
  Vector<uint32, 4> line;
#pragma unroll
  for (int i = 0; i < 4; ++i)
    line.at[i] = word(ws::min(first + i * WARP_SIZE + lane_index(), end - 1));
  panel.lines[lane_index()] = line;
}

// By a whole warp, which is in step again when it returns.
WS_INLINE void fill_panels(StageScales& scales, const StageMetadata& metadata, int rows_before) {
  // A scale for 128 terms serves all four steps. One that is applied afterwards counts as 1 here.
  const auto for_all_steps = [](float scale) {
    return (bit_cast<uint32>(scale) >> 23 & 0xff) * 0x01010101u;
  };
#pragma unroll 1
  for (int set = 0; set < PANEL_SETS; ++set) {
    fill_panel(scales.panels[set].tokens, 0, TILE_M, [&](int row) {
      if constexpr (TAKES_FP4) return scales.of_tokens[row].at[set];
      return for_all_steps(
          A_SCALES == Scales::block && !PROMOTES ? metadata.a_scales[rows_before + row] : 1.0f);
    });
#pragma unroll 1
    for (int panel = 0; panel < Panels::OF_WEIGHTS; ++panel)
      fill_panel(
          scales.panels[set].weights[panel], 128 * panel, WEIGHT_ROWS, [&](uint32 row) -> uint32 {
            if constexpr (!IS_PACKED)
              return for_all_steps(B_BLOCK_ROWS > 0 ? metadata.b_scales[row / RUN] : 1.0f);
            if constexpr (TAKES_FP4)
              return reinterpret_cast<const uint32&>(scales.of_codes[set][row]);
            return reinterpret_cast<const uint16&>(scales.of_codes[0][row]) |
                   reinterpret_cast<const uint16&>(scales.of_codes[STAGE_SLICES - 1][row]) << 16;
          });
  }
  fence_copy_engine();
  sync_warp();
}
