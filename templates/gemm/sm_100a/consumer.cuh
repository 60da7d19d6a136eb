// The tcgen05 main loop. One thread issues the MMAs into tensor memory; the consumer warps read
// them from there, finish them and store them.
//
// A round fills one buffer. For 16-bit operands it is a whole tile. For FP8 it is one stage, so
// that each 128 terms are scaled and added in FP32, as on every other target.
#pragma once
#include "gemm/epilogue.cuh"
#include "gemm/tma/store.cuh"

constexpr int ROUND_K_BLOCKS = is_fp8<In> ? 1 : K_BLOCKS;
constexpr int MEMORY_COLUMNS = tcgen05::COLUMNS > 128 || USES_SCALED_MMA ? 512 : 256;
using Buffers = PipelineStateOf<BUFFERS>;

// The warp after the producers issues the MMAs.
constexpr bool HAS_ISSUING_WARP = true;

// Called by the first consumer warp, before the block synchronises.
WS_INLINE void prepare_consumers(Shared& shared, bool is_last_gemm) {
  tcgen05::allocate<MEMORY_COLUMNS>(shared.loop.memory);
  if (is_last_gemm) tcgen05::stop_allocating();
  tcgen05::before_sync();
}

WS_INLINE void stay_out_of_exchange() {}

// Starts a k-block's MMAs in one buffer, and hands the stage back when it is done.
template <class Weights>
WS_INLINE void start_stage(Shared& shared, const PipelineState& pipeline, const Weights& weights,
                           int buffer, bool starts_round) {
  const Stage& stage = shared.stages[pipeline.stage];
  const uint32 acc = tcgen05::address(shared.loop.memory, 0, buffer * tcgen05::COLUMNS);
  tcgen05::after_sync();
  if constexpr (is_same<Weights, Widened>) {
    const int room = BUFFERS * tcgen05::COLUMNS + buffer * Widened::SCALE_COLUMNS;
    weights.multiply(stage, acc, tcgen05::address(shared.loop.memory, 0, room));
  } else {
#pragma unroll
    for (int k_byte = 0; k_byte < ROW_BYTES; k_byte += tcgen05::MMA_K_BYTES)
      tcgen05::multiply(acc, tcgen05::operand(&stage.a[0][k_byte]),
                        tcgen05::operand(&stage.b[0][0][k_byte]), !starts_round || k_byte > 0);
  }
  tcgen05::commit(shared.empty[pipeline.stage]);
}

template <class Format = WeightFormat>
WS_INLINE void widen(Widened& weights, const Stage& stage) {
  weights.fill<Format>(stage);
}
WS_INLINE void widen(uint8, const Stage&) {}

// One thread issues. The rest of its warp stays only to widen MXFP4.
WS_INLINE void issue_mmas(Shared& shared) {
  const bool issues = elected();
  if (!issues && !USES_SCALED_MMA) return;
  LoopState& loop = shared.loop;
  PipelineState pipeline;
  Buffers buffers;
  for (;;) {
    shared.full[pipeline.stage].wait(pipeline.phase);
    loop.drained[buffers.stage].wait(buffers.phase ^ 1);
    const Tile tile = shared.metadata[pipeline.stage].tile;
    if (issues) loop.tiles[buffers.stage] = tile;
    if (tile.rows < 0) break;

#pragma unroll 1
    for (int k_block = 0; k_block < K_BLOCKS; ++k_block, pipeline.advance()) {
      const bool starts_round = k_block % ROUND_K_BLOCKS == 0;
      if (starts_round) loop.drained[buffers.stage].wait(buffers.phase ^ 1);
      shared.full[pipeline.stage].wait(pipeline.phase);
      widen(loop.weights[buffers.stage], shared.stages[pipeline.stage]);
      if (issues)
        start_stage(shared, pipeline, loop.weights[buffers.stage], buffers.stage, starts_round);
      if ((k_block + 1) % ROUND_K_BLOCKS != 0) continue;
      if (issues) {
        tcgen05::commit(loop.filled[buffers.stage]);
        loop.filled[buffers.stage].arrive();
      }
      buffers.advance();
    }
  }
  if (!issues) return;
  loop.filled[buffers.stage].arrive();
  loop.filled[buffers.stage].arrive();
}

WS_INLINE void release(Barrier& barrier) {
  sync_warp();
  if (lane_index() == 0) barrier.arrive();
}

// Adds one buffer to `acc`, by the scales of the stage that it came from.
WS_INLINE void drain_round(Shared& shared, const PipelineState& pipeline, const Buffers& buffers,
                           const Tile& tile, Finished& acc) {
  const StageMetadata& metadata = shared.metadata[pipeline.stage];
  if constexpr (LOADS_SCALES) shared.full[pipeline.stage].wait(pipeline.phase);
  const float row_scale =
      A_SCALES == Scales::block ? metadata.a_scales[scales_before(tile) + acc.row(0)] : 1.0f;
  shared.loop.filled[buffers.stage].wait(buffers.phase);
  tcgen05::after_sync();

  const uint32 first = tcgen05::address(shared.loop.memory, acc.row(0) - lane_index(),
                                        buffers.stage * tcgen05::COLUMNS);
#pragma unroll
  for (int i = 0; i < MATRICES * Finished::COLUMNS; i += tcgen05::LOAD_COLUMNS) {
    const int matrix = i / Finished::COLUMNS, c = i % Finished::COLUMNS;
    float partial[tcgen05::LOAD_COLUMNS];
    tcgen05::load(partial, first + matrix * TILE_N + acc.column(c));
    const float* const b_scales = metadata.b_scales + matrix * RUNS + acc.column(c) / RUN;
    const float scale = row_scale * (B_BLOCK_ROWS > 1 ? *b_scales : 1.0f);
    tcgen05::await_loads(partial);
#pragma unroll
    for (int j = 0; j < tcgen05::LOAD_COLUMNS; ++j)
      acc.at(matrix, 0, c + j) += (RUN == 1 ? scale * b_scales[j] : scale) * partial[j];
  }
  tcgen05::before_sync();
  release(shared.loop.drained[buffers.stage]);
  if constexpr (LOADS_SCALES) release(shared.empty[pipeline.stage]);
}

template <class Hooks>
WS_INLINE void consume_tiles(Shared& shared, const Epilogue& epilogue, const Store& store,
                             Hooks& hooks, bool) {
  const int warpgroup = ws::shuffle(thread_index() / WARPGROUP_SIZE, 0);
  PipelineState pipeline;
  Buffers buffers;
  for (;;) {
    shared.loop.filled[buffers.stage].wait(buffers.phase);
    const Tile tile = shared.loop.tiles[buffers.stage];
    if (tile.rows < 0) break;
    store.prepare(tile, hooks);
    epilogue.prepare(Finished{warpgroup}, tile, hooks);
    Finished acc{warpgroup};
#pragma unroll 1
    for (int round = 0; round < K_BLOCKS / ROUND_K_BLOCKS; ++round) {
      drain_round(shared, pipeline, buffers, tile, acc);
      pipeline.advance_by(ROUND_K_BLOCKS);
      buffers.advance();
    }
    epilogue.apply(acc, tile, shared.row_maxima, hooks);
    store.write(acc, tile, shared.staging, hooks);
    sync_warp();
  }
  store.drain();

  sync_threads<CONSUMER_THREADS>(1);
  tcgen05::after_sync();
  if (thread_index() < WARP_SIZE) tcgen05::release<MEMORY_COLUMNS>(shared.loop.memory);
}
