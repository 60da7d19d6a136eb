// Fills the stages. One warp copies the operands and another the block scales: issuing a stage's
// copies takes a warp longer than a small tile takes to multiply.
#pragma once
#include "gemm/tma/pipeline.cuh"

// All lanes of a warp run a producer together.
struct OperandProducer {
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
    if (!IS_PACKED && elected()) {
#pragma unroll 1
      for (int k_block = 0; k_block < ws::min(K_BLOCKS, 3); ++k_block) {
        const Coordinates at = weights_at(tile, k_block);
        prefetch_box(b, at);
        if constexpr (GATED) prefetch_box(up, at);
      }
    }
    sync_warp();
  }

  WS_INLINE void load(Shared& shared, PipelineState& pipeline, const Tile& tile) const {
    const KBlocks k_blocks;
    shared.empty[pipeline.stage].wait(pipeline.phase ^ 1);
    if (elected()) {
      shared.metadata[pipeline.stage].tile = tile;
      PipelineState own = pipeline;
#pragma unroll 1
      for (int k_block = k_blocks.first; k_block < k_blocks.end; ++k_block, own.advance()) {
        Stage& stage = shared.stages[own.stage];
        Barrier& full = shared.full[own.stage];
        shared.empty[own.stage].wait(own.phase ^ 1);
        full.arrive_expecting(sizeof(stage.a) + MATRICES * WEIGHT_BYTES);
        // Even the hint to keep them as usual would slow the reading of weights.
        if (streams_weights)
          load_matrices(stage, tile, k_block, full, CachePolicy::evict_first());
        else
          load_matrices(stage, tile, k_block, full);
        load_rows<PAIR == Pair::share_a>(stage.a, a,
                                         {k_block * BLOCK_K, tile.first_row, tile.batch()}, full);
      }
    }
    sync_warp();
    pipeline.advance_by(k_blocks.end - k_blocks.first);
  }

  static WS_INLINE void announce_end(Shared& shared, const PipelineState& pipeline) {
    shared.empty[pipeline.stage].wait(pipeline.phase ^ 1);
    if (!elected()) return;
    shared.metadata[pipeline.stage].tile.rows = -1;
    shared.full[pipeline.stage].arrive();
  }

 private:
  static_assert(PAIR != Pair::share_b || !IS_PACKED, "packed weights are not shared");
  static_assert(PAIR != Pair::share_a || TILE_M % 16 == 0, "half a shared tile is 8 rows or more");
  static_assert(PAIR != Pair::share_b || !INTERLEAVED, "interleaved weights are not shared");

  // The map of interleaved weights has a batch for each run of rows, and a box is several batches.
  static WS_INLINE Coordinates weights_at(const Tile& tile, int k_block) {
    if constexpr (INTERLEAVED)
      return {k_block * BLOCK_K, 0, tile.group * (N / INTERLEAVE) + tile.first_column / INTERLEAVE};
    return {k_block * BLOCK_K, tile.first_column, tile.group};
  }

  template <class... Policy>
  WS_INLINE void load_matrices(Stage& stage, const Tile& tile, int k_block, Barrier& full,
                               Policy... policy) const {
    load_weights(stage.b[0], b, tile, k_block, full, policy...);
    if constexpr (GATED) load_weights(stage.b[MATRICES - 1], up, tile, k_block, full, policy...);
  }

  template <int ROWS, class... Policy>
  static WS_INLINE void load_weights(uint8 (&rows)[ROWS][ROW_BYTES], const TensorMap& map,
                                     const Tile& tile, int k_block, Barrier& full,
                                     Policy... policy) {
    if constexpr (IS_PACKED) {
#pragma unroll
      for (int i = 0; i < STAGE_SLICES; ++i) {
        // A slice past the last is another matrix's. Atoms past the last come as zeros.
        const int slice = k_block * STAGE_SLICES + i;
        const int atom =
            i == 0 || slice < PACKED_SLICES ? tile.first_column / packed::ATOM_ROWS : N;
        load_box(rows[i * ROWS / STAGE_SLICES], map, {0, atom, tile.group * PACKED_SLICES + slice},
                 full, policy...);
      }
    } else {
      load_rows<PAIR == Pair::share_b>(rows, map, weights_at(tile, k_block), full, policy...);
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

// The fp32 scales of `a` come by tensor copy when they are aligned and column-major. Other fp32
// ones come by word copies, which take any strides; for `a` those cost a large GEMM about a
// tenth of its speed. Scales of other types pass through this warp's registers, to be widened.
struct ScaleProducer {
  const TensorMap& a_map;
  const View<const AScale>& a_scales;
  const View<const BScale>& b_scales;
  const View<const BScale>& up_scales;
  bool a_is_mapped;

  WS_INLINE void prefetch_maps() const {
    if (maps_a() && elected()) prefetch_map(a_map);
  }

  WS_INLINE void prefetch_weights(const Tile&) const {}

  WS_INLINE void load(Shared& shared, PipelineState& pipeline, const Tile& tile) const {
    if constexpr (is_same<AScale, fp32> && is_same<BScale, fp32> && MATRICES * RUNS <= WARP_SIZE)
      copy(shared, pipeline, tile);
    else
      convert(shared, pipeline, tile);
  }

  static WS_INLINE void announce_end(Shared& shared, const PipelineState& pipeline) {
    shared.empty[pipeline.stage].wait(pipeline.phase ^ 1);
    shared.full[pipeline.stage].arrive();
  }

 private:
  WS_INLINE bool maps_a() const { return A_SCALES == Scales::block && a_is_mapped; }

  // The row of the scales that covers a run of the tile's columns.
  static WS_INLINE int block_of(const Tile& tile, int run) {
    return ws::min(tile.first_column + run * RUN, N - 1) / ws::max(B_BLOCK_ROWS, 1);
  }

  WS_INLINE void load_mapped(StageMetadata& metadata, const Tile& tile, int k_block,
                             Barrier& full) const {
    if (!elected()) return;
    full.expect(sizeof(metadata.a_scales));
    load_box(metadata.a_scales, a_map,
             {tile.first_row - scales_before(tile), k_block, tile.batch()}, full);
  }

  WS_INLINE void copy(Shared& shared, PipelineState& pipeline, const Tile& tile) const {
    const KBlocks k_blocks;
    // A lane fetches the scale of one run of b or up.
    const int lane = lane_index();
    const bool of_up = GATED && lane >= RUNS;
    const int block = block_of(tile, lane % RUNS);
    const int first = k_blocks.first / STAGES_PER_B_SCALE;
    const BScale* b_scale =
        of_up ? &up_scales(tile.group, block, first) : &b_scales(tile.group, block, first);
    const int64 b_scale_step = of_up ? up_scales.stride[2] : b_scales.stride[2];

#pragma unroll 1
    for (int k_block = k_blocks.first; k_block < k_blocks.end; ++k_block, pipeline.advance()) {
      StageMetadata& metadata = shared.metadata[pipeline.stage];
      Barrier& full = shared.full[pipeline.stage];
      shared.empty[pipeline.stage].wait(pipeline.phase ^ 1);
      if (maps_a()) {
        load_mapped(metadata, tile, k_block, full);
      } else if constexpr (A_SCALES == Scales::block) {
#pragma unroll 1
        for (int row = lane; row < tile.rows; row += WARP_SIZE)
          copy_word_async(&metadata.a_scales[scales_before(tile) + row],
                          &a_scales(tile.batch(), tile.first_row + row, k_block));
      }
      sync_warp();
      if constexpr (B_BLOCK_ROWS > 0) {
        if (lane < MATRICES * RUNS) copy_word_async(&metadata.b_scales[lane], b_scale);
        if ((k_block + 1) % STAGES_PER_B_SCALE == 0) b_scale += b_scale_step;
      }
      full.arrive_after_copies();
    }
  }

  WS_INLINE void convert(Shared& shared, PipelineState& pipeline, const Tile& tile) const {
    const KBlocks k_blocks;
#pragma unroll 1
    for (int k_block = k_blocks.first; k_block < k_blocks.end; ++k_block, pipeline.advance()) {
      StageMetadata& metadata = shared.metadata[pipeline.stage];
      Barrier& full = shared.full[pipeline.stage];
      shared.empty[pipeline.stage].wait(pipeline.phase ^ 1);
      if (maps_a()) {
        load_mapped(metadata, tile, k_block, full);
      } else if constexpr (A_SCALES == Scales::block) {
        fill<TILE_M>(metadata.a_scales + scales_before(tile), tile.rows, [&](int row) {
          return scale_at(a_scales, tile.batch(), tile.first_row + row, k_block);
        });
      }
      sync_warp();
      if constexpr (B_BLOCK_ROWS > 0) {
#pragma unroll 1
        for (int matrix = 0; matrix < MATRICES; ++matrix)
          fill<RUNS>(metadata.b_scales + matrix * RUNS, RUNS, [&](int run) {
            const View<const BScale> scales = matrix == 0 ? b_scales : up_scales;
            return scale_at(scales, tile.group, block_of(tile, run), k_block / STAGES_PER_B_SCALE);
          });
      }
      full.arrive();
    }
  }

  // Writes `count` of at most MOST values. A lane has several reads in flight before it stores.
  template <int MOST, class Read>
  static WS_INLINE void fill(float* values, int count, Read read) {
    constexpr int BATCH = ws::min(ceil_div(MOST, WARP_SIZE), 4);
#pragma unroll 1
    for (int first = lane_index(); first < count; first += BATCH * WARP_SIZE) {
      float held[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) held[i] = read(ws::min(first + i * WARP_SIZE, count - 1));
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (first + i * WARP_SIZE < count) values[first + i * WARP_SIZE] = held[i];
    }
  }
};
