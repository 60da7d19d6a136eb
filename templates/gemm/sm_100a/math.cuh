// The tcgen05 main loop. One thread issues the products into tensor memory; the math warps read
// them from there, finish them and store them.
//
// A round fills one buffer. For 16-bit operands it is a whole tile. For FP8 it is one stage, so
// that each 128 terms are scaled and added in FP32, as on every other target.
#pragma once
#include "gemm/epilogue.cuh"
#include "gemm/tma/store.cuh"

constexpr int ROUND_STEPS = is_fp8<In> ? 1 : STEPS;
constexpr int MEMORY_COLUMNS = tcgen05::COLUMNS > 128 || USES_SCALED_MMA ? 512 : 256;
using Buffers = RingOf<BUFFERS>;

// The warp after the loaders issues the products.
constexpr bool HAS_ISSUING_WARP = true;

// Called by the first math warp, before the block meets.
WS_INLINE void prepare_math(Shared& shared, bool is_last_product) {
  tcgen05::allocate<MEMORY_COLUMNS>(shared.loop.memory);
  if (is_last_product) tcgen05::stop_allocating();
  tcgen05::before_sync();
}

WS_INLINE void stay_out_of_exchange() {}

// Starts a stage's product in one buffer, and hands the stage back when it is done.
template <class Weights>
WS_INLINE void start_stage(Shared& shared, const Ring& ring, const Weights& weights, int buffer,
                           bool starts_round) {
  const Stage& stage = shared.stages[ring.stage];
  const uint32 sums = tcgen05::address(shared.loop.memory, 0, buffer * tcgen05::COLUMNS);
  tcgen05::after_sync();
  if constexpr (is_same<Weights, Widened>) {
    const int room = BUFFERS * tcgen05::COLUMNS + buffer * Widened::SCALE_COLUMNS;
    weights.multiply(stage, sums, tcgen05::address(shared.loop.memory, 0, room));
  } else {
#pragma unroll
    for (int depth = 0; depth < ROW_BYTES; depth += tcgen05::DEPTH_BYTES)
      tcgen05::multiply(sums, tcgen05::operand(&stage.a[0][depth]),
                        tcgen05::operand(&stage.b[0][0][depth]), !starts_round || depth > 0);
  }
  tcgen05::commit(shared.empty[ring.stage]);
}

template <class Format = WeightFormat>
WS_INLINE void widen(Widened& weights, const Stage& stage) {
  weights.fill<Format>(stage);
}
WS_INLINE void widen(uint8, const Stage&) {}

// One thread issues. The rest of its warp stays only to widen MXFP4.
WS_INLINE void issue_products(Shared& shared) {
  const bool issues = elected();
  if (!issues && !USES_SCALED_MMA) return;
  LoopState& loop = shared.loop;
  Ring ring;
  Buffers buffers;
  for (;;) {
    shared.full[ring.stage].wait(ring.parity);
    loop.drained[buffers.stage].wait(buffers.parity ^ 1);
    const Tile tile = shared.notes[ring.stage].tile;
    if (issues) loop.tiles[buffers.stage] = tile;
    if (tile.rows < 0) break;

#pragma unroll 1
    for (int step = 0; step < STEPS; ++step, ring.advance()) {
      const bool starts_round = step % ROUND_STEPS == 0;
      if (starts_round) loop.drained[buffers.stage].wait(buffers.parity ^ 1);
      shared.full[ring.stage].wait(ring.parity);
      widen(loop.weights[buffers.stage], shared.stages[ring.stage]);
      if (issues)
        start_stage(shared, ring, loop.weights[buffers.stage], buffers.stage, starts_round);
      if ((step + 1) % ROUND_STEPS != 0) continue;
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

// Adds one buffer to `sums`, by the scales of the stage that it came from.
WS_INLINE void drain_round(Shared& shared, const Ring& ring, const Buffers& buffers,
                           const Tile& tile, Finished& sums) {
  const StageNotes& notes = shared.notes[ring.stage];
  if constexpr (LOADS_SCALES) shared.full[ring.stage].wait(ring.parity);
  const float row_scale =
      A_SCALES == Scales::block ? notes.a_scales[scales_before(tile) + sums.row(0)] : 1.0f;
  shared.loop.filled[buffers.stage].wait(buffers.parity);
  tcgen05::after_sync();

  const uint32 first = tcgen05::address(shared.loop.memory, sums.row(0) - lane_index(),
                                        buffers.stage * tcgen05::COLUMNS);
#pragma unroll
  for (int i = 0; i < MATRICES * Finished::COLUMNS; i += tcgen05::LOAD_COLUMNS) {
    const int matrix = i / Finished::COLUMNS, c = i % Finished::COLUMNS;
    float partial[tcgen05::LOAD_COLUMNS];
    tcgen05::load(partial, first + matrix * TILE_N + sums.column(c));
    const float* const b_scales = notes.b_scales + matrix * RUNS + sums.column(c) / RUN;
    const float scale = row_scale * (B_BLOCK_ROWS > 1 ? *b_scales : 1.0f);
    tcgen05::await_loads(partial);
#pragma unroll
    for (int j = 0; j < tcgen05::LOAD_COLUMNS; ++j)
      sums.at(matrix, 0, c + j) += (RUN == 1 ? scale * b_scales[j] : scale) * partial[j];
  }
  tcgen05::before_sync();
  release(shared.loop.drained[buffers.stage]);
  if constexpr (LOADS_SCALES) release(shared.empty[ring.stage]);
}

template <class Link>
WS_INLINE void compute_tiles(Shared& shared, const Epilogue& epilogue, const Store& store,
                             Link& link) {
  const int warpgroup = from_lane(thread_index() / WARPGROUP_SIZE, 0);
  Ring ring;
  Buffers buffers;
  for (;;) {
    shared.loop.filled[buffers.stage].wait(buffers.parity);
    const Tile tile = shared.loop.tiles[buffers.stage];
    if (tile.rows < 0) break;
    store.prepare(tile, link);
    epilogue.prepare(tile);
    Finished sums{warpgroup};
#pragma unroll 1
    for (int round = 0; round < STEPS / ROUND_STEPS; ++round) {
      drain_round(shared, ring, buffers, tile, sums);
      ring.advance_by(ROUND_STEPS);
      buffers.advance();
    }
    epilogue.apply(sums, tile, shared.row_maxima);
    store.write(sums, tile, shared.staging, link);
    sync_warp();
  }
  store.drain();

  sync_threads<MATH_THREADS>(1);
  tcgen05::after_sync();
  if (thread_index() < WARP_SIZE) tcgen05::release<MEMORY_COLUMNS>(shared.loop.memory);
}
