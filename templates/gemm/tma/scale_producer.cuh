// Brings each stage its block scales. That takes a warp of its own, as issuing a stage's copies
// takes a warp longer than a small tile takes to multiply.
#pragma once
#include "gemm/tma/gather.cuh"

// The fp32 scales of `a` come by tensor copy when they are aligned and column-major. Other fp32
// ones come by word copies, which take any strides. Scales of other types pass through this warp's
// registers, to be widened.
struct ScaleProducer {
  const TensorMap& a_map;
  const View<const AScale>& a_scales;
  const View<const BScale>& b_scales;
  const View<const BScale>& up_scales;
  bool a_is_mapped;
  Sources sources;

  WS_INLINE void prefetch_maps() const {
    if (maps_a() && elected()) prefetch_map(a_map);
  }

  WS_INLINE void prefetch_weights(const Tile&) const {}

  WS_INLINE void load(Shared& shared, PipelineState& pipeline, const Tile& tile,
                      bool is_early) const {
    if (is_early) {
      if constexpr (B_BLOCK_ROWS > 0)
        prefetch_far(&b_scales(tile.group, block_of(tile, lane_index() % RUNS), 0));
      ws::pdl_wait();
    }
    if constexpr (is_same<AScale, fp32> && is_same<BScale, fp32> && MATRICES * RUNS <= WARP_SIZE)
      copy(shared, pipeline, tile);
    else
      convert(shared, pipeline, tile);
  }

  static WS_INLINE void announce_end(Shared& shared, const PipelineState& pipeline) {
    shared.empty[pipeline.stage].wait(pipeline.phase ^ 1);
    shared.full[pipeline.stage].arrive();
    SharedGather::announce_end(shared.full[pipeline.stage]);
    if (GATHERS_SCALES && lane_index() == 0) shared.full[pipeline.stage].arrive();
  }

 private:
  static constexpr bool LOADS_A = A_SCALES == Scales::block && !GATHERED;

  WS_INLINE bool maps_a() const { return LOADS_A && a_is_mapped; }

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
    GatheredScales gathered(sources, tile);
    SharedGather rows(sources, tile);
    // A lane fetches the scale of one run of b or up.
    const int lane = lane_index();
    const bool of_up = GATED && lane >= RUNS;
    const int block = block_of(tile, lane % RUNS);
    const int first = k_blocks.first / STAGES_PER_B_SCALE;
    const BScale* b_scale =
        of_up ? &up_scales(tile.group, block, first) : &b_scales(tile.group, block, first);
    const int64 b_scale_step = of_up ? up_scales.stride[2] : b_scales.stride[2];
    // Working an address out anew would take longer than the warp has for it.
    const AScale* a_scale = &a_scales(tile.batch(), tile.first_row + lane, k_blocks.first);
    const uint32 a_place = held(4 * (scales_before(tile) + lane));

#pragma unroll 1
    for (int k_block = k_blocks.first; k_block < k_blocks.end; ++k_block, pipeline.advance()) {
      StageMetadata& metadata = shared.metadata[pipeline.stage];
      Barrier& full = shared.full[pipeline.stage];
      gathered.fetch(a_scales, k_block);
      shared.empty[pipeline.stage].wait(pipeline.phase ^ 1);
      rows.copy(sources, shared, pipeline.stage, k_block);
      if (maps_a()) {
        load_mapped(metadata, tile, k_block, full);
      } else if constexpr (LOADS_A) {
        const AScale* from = a_scale;
        uint8* const to = reinterpret_cast<uint8*>(metadata.a_scales) + a_place;
#pragma unroll
        for (int first = 0; first < TILE_M; first += WARP_SIZE) {
          if (lane < tile.rows - first) copy_word_async(to + 4 * first, from);
          from = opaque(from + WARP_SIZE * a_scales.stride[1]);
        }
        a_scale += a_scales.stride[2];
      }
      sync_warp();
      if constexpr (B_BLOCK_ROWS > 0) {
        if (lane < MATRICES * RUNS) copy_word_async(&metadata.b_scales[lane], b_scale);
        if ((k_block + 1) % STAGES_PER_B_SCALE == 0) b_scale += b_scale_step;
      }
      full.arrive_after_copies();
      gathered.store(metadata, k_block, full);
    }
  }

  WS_INLINE void convert(Shared& shared, PipelineState& pipeline, const Tile& tile) const {
    const KBlocks k_blocks;
    GatheredScales gathered(sources, tile);
    SharedGather rows(sources, tile);
#pragma unroll 1
    for (int k_block = k_blocks.first; k_block < k_blocks.end; ++k_block, pipeline.advance()) {
      StageMetadata& metadata = shared.metadata[pipeline.stage];
      Barrier& full = shared.full[pipeline.stage];
      gathered.fetch(a_scales, k_block);
      shared.empty[pipeline.stage].wait(pipeline.phase ^ 1);
      rows.copy(sources, shared, pipeline.stage, k_block);
      if (maps_a()) {
        load_mapped(metadata, tile, k_block, full);
      } else if constexpr (LOADS_A) {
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
      gathered.store(metadata, k_block, full);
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
