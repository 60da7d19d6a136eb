// Fills the stages: operands by tensor copy, scales by word copies, which take any strides.
#pragma once
#include "gemm/sm90/pipeline.cuh"

// All lanes of the loader warp run it together.
struct Loader {
  const TensorMap& a;
  const TensorMap& b;
  const TensorMap& up;
  const View<const fp32>& a_scales;
  const View<const fp32>& b_scales;
  const View<const fp32>& up_scales;

  WS_INLINE void prefetch_maps() const {
    if (!elected()) return;
    prefetch_map(a);
    prefetch_map(b);
    if constexpr (GATED) prefetch_map(up);
  }

  // Draws the first weights into the L2 cache while the previous kernel ends. The cache is
  // coherent, so this is right even if that kernel is still writing them.
  WS_INLINE void prefetch_weights(const Tile& tile) const {
    if (!elected()) return;
    const Steps steps;
    const int row = tile.first_column + (PAIR == Pair::share_b ? rank_in_cluster() * TILE_N / 2 : 0);
#pragma unroll 1
    for (int step = steps.first; step < lesser(steps.end, steps.first + STAGES); ++step) {
      prefetch_box(b, {step * STAGE_DEPTH, row, tile.group});
      if constexpr (GATED) prefetch_box(up, {step * STAGE_DEPTH, row, tile.group});
    }
  }

  WS_INLINE void load(Shared& shared, Ring& ring, const Tile& tile) const {
    const Steps steps;
    // A lane fetches the scale of every 32nd row of a, and of one run of b or up.
    const int lane = lane_index();
    const float* a_scale = &a_scales(tile.batch(), tile.first_row + lane, steps.first);
    const bool of_up = GATED && lane >= RUNS;
    const int block = lesser(tile.first_column + lane % RUNS * RUN, N - 1) / SCALE_BLOCK;
    const float* b_scale = of_up ? &up_scales(tile.group, block, steps.first)
                                 : &b_scales(tile.group, block, steps.first);
    const int64 b_scale_step = of_up ? up_scales.stride[2] : b_scales.stride[2];

#pragma unroll 1
    for (int step = steps.first; step < steps.end; ++step, ring.advance()) {
      StageNotes& notes = shared.notes[ring.stage];
      Barrier& full = shared.full[ring.stage];
      shared.empty[ring.stage].wait(ring.parity ^ 1);

      if (elected()) {
        if (step == steps.first) notes.tile = tile;
        full.arrive_expecting(sizeof(Stage));
        load_operands(shared.stages[ring.stage], full, tile, step * STAGE_DEPTH);
      }
      if constexpr (A_SCALES == Scales::block) {
#pragma unroll
        for (int row = 0; row < TILE_M; row += WARP_SIZE)
          if (row + lane < tile.rows)
            copy_word_async(&notes.a_scales[row + lane], a_scale + row * a_scales.stride[1]);
        a_scale += a_scales.stride[2];
      }
      if constexpr (B_SCALES == Scales::block) {
        if (lane < MATRICES * RUNS) copy_word_async(&notes.b_scales[lane], b_scale);
        b_scale += b_scale_step;
      }
      if constexpr (LOADS_SCALES) full.arrive_after_copies();
    }
  }

  static WS_INLINE void announce_end(Shared& shared, const Ring& ring) {
    shared.empty[ring.stage].wait(ring.parity ^ 1);
    if (elected()) {
      shared.notes[ring.stage].tile.rows = -1;
      shared.full[ring.stage].arrive();
    }
    if constexpr (LOADS_SCALES) shared.full[ring.stage].arrive();
  }

 private:
  static_assert(MATRICES * RUNS <= WARP_SIZE, "each run of columns needs a lane for its scale");
  static_assert(PAIR != Pair::share_a || TILE_M % 16 == 0, "half a shared tile is 8 rows or more");

  WS_INLINE void load_operands(Stage& stage, Barrier& full, const Tile& tile, int depth) const {
    const Coordinates weights = {depth, tile.first_column, tile.group};
    load_rows<PAIR == Pair::share_b>(stage.b[0], b, weights, full);
    if constexpr (GATED) load_rows<PAIR == Pair::share_b>(stage.b[MATRICES - 1], up, weights, full);
    load_rows<PAIR == Pair::share_a>(stage.a, a, {depth, tile.first_row, tile.batch()}, full);
  }

  // Of a shared operand, each block of the pair loads half for both.
  template <bool SHARED, int ROWS>
  static WS_INLINE void load_rows(uint8 (&rows)[ROWS][ROW_BYTES], const TensorMap& map,
                                  Coordinates at, Barrier& full) {
    if constexpr (SHARED) {
      const int first = rank_in_cluster() * (ROWS / 2);
      at.row += first;
      multicast_box(rows[first], map, at, full, 0b11);
    } else {
      load_box(rows, map, at, full);
    }
  }
};
