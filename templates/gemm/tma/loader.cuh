// Fills the stages. One warp copies the operands and another the block scales: issuing a stage's
// copies takes a warp longer than a small tile takes to multiply.
#pragma once
#include "gemm/tma/pipeline.cuh"

// All lanes of a warp run a loader together.
struct OperandLoader {
  const TensorMap& a;
  const TensorMap& b;
  const TensorMap& up;
  // Whether the L2 cache should drop the weights first.
  bool streams_weights;

  WS_INLINE void prefetch_maps() const {
    if (!elected()) return;
    prefetch_map(a);
    prefetch_map(b);
    if constexpr (GATED) prefetch_map(up);
  }

  // Keeps the memory busy while a tile's rows are on their way. More would delay the rows.
  WS_INLINE void prefetch_weights(const Tile& tile) const {
    if (!IS_MXFP4 && elected()) {
#pragma unroll 1
      for (int step = 0; step < lesser(STEPS, 3); ++step) {
        const Coordinates at = {step * STAGE_DEPTH, tile.first_column, tile.group};
        prefetch_box(b, at);
        if constexpr (GATED) prefetch_box(up, at);
      }
    }
    sync_warp();
  }

  WS_INLINE void load(Shared& shared, Ring& ring, const Tile& tile) const {
    const Steps steps;
    shared.empty[ring.stage].wait(ring.parity ^ 1);
    if (elected()) {
      shared.notes[ring.stage].tile = tile;
      Ring own = ring;
#pragma unroll 1
      for (int step = steps.first; step < steps.end; ++step, own.advance()) {
        Stage& stage = shared.stages[own.stage];
        Barrier& full = shared.full[own.stage];
        shared.empty[own.stage].wait(own.parity ^ 1);
        full.arrive_expecting(sizeof(stage.a) + MATRICES * WEIGHT_BYTES);
        // Even the hint to keep them as usual would slow the reading of weights.
        if (streams_weights)
          load_matrices(stage, tile, step, full, CachePolicy::evict_first());
        else
          load_matrices(stage, tile, step, full);
        load_rows<PAIR == Pair::share_a>(stage.a, a,
                                         {step * STAGE_DEPTH, tile.first_row, tile.batch()}, full);
      }
    }
    sync_warp();
    ring.advance_by(steps.end - steps.first);
  }

  static WS_INLINE void announce_end(Shared& shared, const Ring& ring) {
    shared.empty[ring.stage].wait(ring.parity ^ 1);
    if (!elected()) return;
    shared.notes[ring.stage].tile.rows = -1;
    shared.full[ring.stage].arrive();
  }

 private:
  static_assert(PAIR != Pair::share_b || !IS_MXFP4, "packed weights are not shared");
  static_assert(PAIR != Pair::share_a || TILE_M % 16 == 0, "half a shared tile is 8 rows or more");

  template <class... Policy>
  WS_INLINE void load_matrices(Stage& stage, const Tile& tile, int step, Barrier& full,
                               Policy... policy) const {
    load_weights(stage.b[0], b, tile, step, full, policy...);
    if constexpr (GATED) load_weights(stage.b[MATRICES - 1], up, tile, step, full, policy...);
  }

  template <int ROWS, class... Policy>
  static WS_INLINE void load_weights(uint8 (&rows)[ROWS][ROW_BYTES], const TensorMap& map,
                                     const Tile& tile, int step, Barrier& full, Policy... policy) {
    if constexpr (IS_MXFP4) {
#pragma unroll
      for (int i = 0; i < STAGE_SLICES; ++i) {
        // A slice past the last is another matrix's. Units past the last come as zeros.
        const int slice = step * STAGE_SLICES + i;
        const int unit = i == 0 || slice < PACKED_SLICES ? tile.first_column / mxfp4::UNIT_ROWS : N;
        load_box(rows[i * ROWS / STAGE_SLICES], map, {0, unit, tile.group * PACKED_SLICES + slice},
                 full, policy...);
      }
    } else {
      const Coordinates at = {step * STAGE_DEPTH, tile.first_column, tile.group};
      load_rows<PAIR == Pair::share_b>(rows, map, at, full, policy...);
    }
  }

  // Of a shared operand, each block of the pair loads half for both.
  template <bool SHARED, int ROWS, class... Policy>
  static WS_INLINE void load_rows(uint8 (&rows)[ROWS][ROW_BYTES], const TensorMap& map,
                                  Coordinates at, Barrier& full, Policy... policy) {
    if constexpr (SHARED) {
      const int first = rank_in_cluster() * (ROWS / 2);
      at.row += first;
      multicast_box(rows[first], map, at, full, 0b11, policy...);
    } else {
      load_box(rows, map, at, full, policy...);
    }
  }
};

// The scales of `a` come by tensor copy when they are aligned and column-major. All others come by
// word copies, which take any strides; for `a` those cost a large product about a tenth of its
// speed.
struct ScaleLoader {
  const TensorMap& a_map;
  const View<const fp32>& a_scales;
  const View<const fp32>& b_scales;
  const View<const fp32>& up_scales;
  bool a_is_mapped;

  WS_INLINE void prefetch_maps() const {
    if (maps_a() && elected()) prefetch_map(a_map);
  }

  WS_INLINE void prefetch_weights(const Tile&) const {}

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
      if (maps_a()) {
        if (elected()) {
          full.expect(sizeof(notes.a_scales));
          load_box(notes.a_scales, a_map,
                   {tile.first_row - scales_before(tile), step, tile.batch()}, full);
        }
      } else if constexpr (A_SCALES == Scales::block) {
#pragma unroll 1
        for (int row = lane; row < tile.rows; row += WARP_SIZE)
          copy_word_async(&notes.a_scales[scales_before(tile) + row],
                          &a_scales(tile.batch(), tile.first_row + row, step));
      }
      sync_warp();
      if constexpr (B_SCALES == Scales::block) {
        if (lane < MATRICES * RUNS) copy_word_async(&notes.b_scales[lane], b_scale);
        b_scale += b_scale_step;
      }
      full.arrive_after_copies();
    }
  }

  static WS_INLINE void announce_end(Shared& shared, const Ring& ring) {
    shared.empty[ring.stage].wait(ring.parity ^ 1);
    shared.full[ring.stage].arrive();
  }

 private:
  static_assert(MATRICES * RUNS <= WARP_SIZE, "each run of columns needs a lane for its scale");

  WS_INLINE bool maps_a() const { return A_SCALES == Scales::block && a_is_mapped; }
};
