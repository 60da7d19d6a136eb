// How the weights come into a stage of the WGMMA loop.
#pragma once
#include "gemm/tma/boxes.cuh"

using Stage = PlainStage;
constexpr int WEIGHT_COPY_BYTES = MATRICES * WEIGHT_BYTES;

static_assert(PAIR != Pair::share_b || !IS_PACKED, "packed weights are not shared");
static_assert(PAIR != Pair::share_b || !INTERLEAVED, "interleaved weights are not shared");

template <int ROWS, class... Policy>
WS_INLINE void load_matrix(uint8 (&rows)[ROWS][ROW_BYTES], const TensorMap& map, const Tile& tile,
                           int k_block, Barrier& full, Policy... policy) {
  if constexpr (IS_PACKED) {
#pragma unroll
    for (int i = 0; i < STAGE_SLICES; ++i)
      load_box(rows[i * ROWS / STAGE_SLICES], map,
               atoms_at(tile.group, tile.first_column, k_block, i), full, policy...);
  } else {
    load_rows<PAIR == Pair::share_b>(
        rows, ROWS, map, weights_at(tile.group, tile.first_column, k_block), full, policy...);
  }
}

template <class... Policy>
WS_INLINE void load_weights(Stage& stage, const TensorMap& b, const TensorMap& up, const Tile& tile,
                            int k_block, Barrier& full, Policy... policy) {
  load_matrix(stage.b[0], b, tile, k_block, full, policy...);
  if constexpr (GATED) load_matrix(stage.b[MATRICES - 1], up, tile, k_block, full, policy...);
}
