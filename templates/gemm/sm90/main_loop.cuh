// The math warpgroups' side of the ring: multiplies stages as they arrive.
#pragma once
#include "gemm/sm90/pipeline.cuh"

// Waits for the next tile's first stage. False when there is none.
WS_INLINE bool receive_tile(Shared& shared, const Ring& ring, Tile& tile) {
  shared.full[ring.stage].wait(ring.parity);
  tile = shared.notes[ring.stage].tile;
  // The shuffle shows the assembler that a warp branches as one on this value.
  tile.rows = from_lane(tile.rows, 0);
  return tile.rows >= 0;
}

WS_INLINE void release_stage(Shared& shared, uint32 stage) {
  sync_warp();
  if constexpr (PAIR == Pair::none) {
    if (lane_index() == 0) shared.empty[stage].arrive();
  } else {
    if (lane_index() < 2) shared.empty[stage].arrive_in_block(lane_index());
  }
}

// For a warpgroup whose rows are all padding.
WS_INLINE void skip_tile(Shared& shared, Ring& ring) {
  const Steps steps;
#pragma unroll 1
  for (int step = steps.first; step < steps.end; ++step, ring.advance()) {
    shared.full[ring.stage].wait(ring.parity);
    release_stage(shared, ring.stage);
  }
}

// A warpgroup's sums come in parts of one instruction's size: each slab, piece by piece.
constexpr int PIECES = Accumulator::WIDE / wgmma::COLUMNS;
constexpr int PARTS = Accumulator::SLABS * PIECES;
constexpr int PART_SIZE = wgmma::COLUMNS / 2;

struct StageOperands {
  wgmma::Operand tall, wide;

  WS_INLINE StageOperands(const Shared& shared, uint32 stage, int warpgroup) {
    const wgmma::Operand a = wgmma::Operand::at(shared.stages) + stage * sizeof(Stage);
    const wgmma::Operand b = a + sizeof(Stage::a);
    tall = (SWAPPED ? b : a) + warpgroup * GROUP_TALL * ROW_BYTES;
    wide = SWAPPED ? a : b;
  }

  // Starts one part's product over the whole depth of the stage.
  WS_INLINE void multiply(wgmma::Accumulators& d, int part, bool accumulate) const {
    constexpr int SLABS_PER_MATRIX = GROUP_TALL / wgmma::ROWS;
    const int slab = part / PIECES;
    const int tall_row = slab / SLABS_PER_MATRIX * TILE_N + slab % SLABS_PER_MATRIX * wgmma::ROWS;
    const int wide_row = part % PIECES * wgmma::COLUMNS;
#pragma unroll
    for (int depth = 0; depth < ROW_BYTES; depth += wgmma::DEPTH_BYTES)
      wgmma::multiply(d, tall + (tall_row * ROW_BYTES + depth),
                      wide + (wide_row * ROW_BYTES + depth), accumulate || depth > 0);
  }
};

// 16-bit operands: the tensor cores accumulate, and one stage is always in flight.
WS_INLINE void multiply_in_place(Shared& shared, Ring& ring, Accumulator& sums) {
  auto& parts = reinterpret_cast<wgmma::Accumulators(&)[PARTS]>(sums.values);
  const Steps steps;
  uint32 previous = 0;
#pragma unroll 1
  for (int step = steps.first; step < steps.end; ++step, ring.advance()) {
    const StageOperands operands(shared, ring.stage, sums.warpgroup);
    shared.full[ring.stage].wait(ring.parity);
    wgmma::begin();
#pragma unroll
    for (int part = 0; part < PARTS; ++part) operands.multiply(parts[part], part, true);
    wgmma::commit();
    wgmma::await_older();
    if (step > steps.first) release_stage(shared, previous);
    previous = ring.stage;
  }
#pragma unroll
  for (int part = 0; part < PARTS; ++part) wgmma::await(parts[part]);
  release_stage(shared, previous);
}

// The block scales of one stage that a thread needs, read before the stage is released.
struct StageScales {
  // This many consecutive columns of a fragment always lie in one run.
  static constexpr int SHARING = SWAPPED ? 2 : RUN / 4;

  float rows[Accumulator::ROWS];
  float columns[MATRICES][Accumulator::COLUMNS / SHARING];

  WS_INLINE void read(const StageNotes& notes, const Accumulator& sums) {
#pragma unroll
    for (int r = 0; r < Accumulator::ROWS; ++r)
      rows[r] = A_SCALES == Scales::block ? notes.a_scales[sums.row(r)] : 1.0f;
#pragma unroll
    for (int i = 0; i < MATRICES * Accumulator::COLUMNS / SHARING; ++i) {
      const int matrix = i % MATRICES, c = i / MATRICES;
      const int run = SWAPPED ? (sums.warpgroup * GROUP_TALL + c * wgmma::ROWS) / RUN : c;
      columns[matrix][c] = B_SCALES == Scales::block ? notes.b_scales[matrix * RUNS + run] : 1.0f;
    }
  }

  WS_INLINE float of(Accumulator::Place at) const {
    return rows[at.r] * columns[at.matrix][at.c / SHARING];
  }
};

// FP8: the tensor cores keep too few bits for a long sum, so each stage is multiplied alone, then
// scaled and added in FP32. While one warpgroup adds, the other has the tensor cores.
WS_INLINE void multiply_and_promote(Shared& shared, Ring& ring, Accumulator& sums) {
  const Steps steps;
  wgmma::Accumulators partial;
#pragma unroll 1
  for (int step = steps.first; step < steps.end; ++step, ring.advance()) {
    const StageOperands operands(shared, ring.stage, sums.warpgroup);
    StageScales scales;
    shared.full[ring.stage].wait(ring.parity);
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
      wgmma::begin();
      operands.multiply(partial, part, false);
      wgmma::commit();
      if (part == 0) scales.read(shared.notes[ring.stage], sums);
      wgmma::await(partial);
      if (part == PARTS - 1) release_stage(shared, ring.stage);
#pragma unroll
      for (int i = 0; i < PART_SIZE; ++i) {
        const int index = part * PART_SIZE + i;
        sums.values[index] += scales.of(Accumulator::place_of(index)) * partial[i];
      }
    }
  }
}

// Adds this block's share of the tile's product to `sums`.
WS_INLINE void multiply_tile(Shared& shared, Ring& ring, Accumulator& sums) {
  if constexpr (is_fp8<In>)
    multiply_and_promote(shared, ring, sums);
  else
    multiply_in_place(shared, ring, sums);
}
