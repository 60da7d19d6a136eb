// Fills the stages. Operands come by tensor copy, and so do the scales of `a` when they are aligned
// and column-major. Other scales come by word copies, which take any strides; for `a` those cost a
// large product about a tenth of its speed.
#pragma once
#include "gemm/sm90/pipeline.cuh"

// All lanes of the loader warp run it together.
struct Loader {
  const TensorMap& a;
  const TensorMap& b;
  const TensorMap& up;
  const TensorMap& a_scales_map;
  const View<const fp32>& a_scales;
  const View<const fp32>& b_scales;
  const View<const fp32>& up_scales;
  bool a_scales_are_mapped;

  WS_INLINE void prefetch_maps() const {
    if (!elected()) return;
    prefetch_map(a);
    prefetch_map(b);
    if constexpr (GATED) prefetch_map(up);
    if (maps_scales()) prefetch_map(a_scales_map);
  }

  WS_INLINE void load(Shared& shared, Ring& ring, const Tile& tile) const {
    const Steps steps;
    // A lane fetches the scale of one run of b or up.
    const int lane = lane_index();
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
        full.arrive_expecting(sizeof(Stage) + (maps_scales() ? sizeof(notes.a_scales) : 0));
        load_operands(shared.stages[ring.stage], full, tile, step * STAGE_DEPTH);
        if (maps_scales())
          load_box(notes.a_scales, a_scales_map,
                   {tile.first_row - scales_before(tile), step, tile.batch()}, full);
      }
      if (A_SCALES == Scales::block && !a_scales_are_mapped) copy_a_scales(notes, tile, step);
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

  WS_INLINE bool maps_scales() const { return A_SCALES == Scales::block && a_scales_are_mapped; }

  WS_INLINE void copy_a_scales(StageNotes& notes, const Tile& tile, int step) const {
#pragma unroll 1
    for (int row = lane_index(); row < tile.rows; row += WARP_SIZE)
      copy_word_async(&notes.a_scales[scales_before(tile) + row],
                      &a_scales(tile.batch(), tile.first_row + row, step));
    sync_warp();
  }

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
