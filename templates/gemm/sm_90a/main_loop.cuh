// The math warpgroups' side of the ring: multiplies stages as they arrive.
#pragma once
#include "gemm/sm_90a/packed.cuh"
#include "gemm/tma/pipeline.cuh"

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

// A warpgroup's sums come in parts of one instruction's size: each slab, piece by piece.
constexpr int PIECES = Accumulator::WIDE / wgmma::COLUMNS;
constexpr int PARTS = Accumulator::SLABS * PIECES;
constexpr int PART_SIZE = wgmma::COLUMNS / 2;

// Where a warpgroup's operands lie in one stage.
struct StageOperands {
  wgmma::Operand tall, wide;

  // The shuffles keep the assembler from working these out again after every barrier.
  static WS_INLINE StageOperands of_first_stage(const Shared& shared, int warpgroup) {
    const wgmma::Operand a = wgmma::Operand::at(shared.stages);
    const wgmma::Operand b = a + sizeof(Stage::a);
    const wgmma::Operand tall = (SWAPPED ? b : a) + warpgroup * GROUP_TALL * ROW_BYTES;
    return {from_lane(tall, 0), from_lane(SWAPPED ? a : b, 0)};
  }

  WS_INLINE StageOperands in_stage(uint32 stage) const {
    const uint32 sixteenths = stage * static_cast<uint32>(sizeof(Stage) / 16);
    return {tall.sixteenths + sixteenths, wide.sixteenths + sixteenths};
  }

  // Starts one part's product over the whole depth of the stage.
  WS_INLINE void multiply(wgmma::Accumulators& d, int part, bool accumulate) const {
    constexpr int SLABS_PER_MATRIX = ceil_div(GROUP_TALL, wgmma::ROWS);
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
WS_INLINE void multiply_in_place(Shared& shared, Ring& ring, StageOperands first,
                                 Accumulator& sums) {
  auto& parts = reinterpret_cast<wgmma::Accumulators(&)[PARTS]>(sums.values);
  const Steps steps;
  uint32 previous = 0;
#pragma unroll 1
  for (int step = steps.first; step < steps.end; ++step, ring.advance()) {
    const StageOperands operands = first.in_stage(ring.stage);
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
  static constexpr int SHARING = RUN == 1 ? 1 : SWAPPED ? 2 : RUN / 4;
  static_assert(RUN > 1 || SWAPPED, "only a swapped tile has the registers for 1x128 scales of b");

  float rows[Accumulator::ROWS];
  float columns[MATRICES][ceil_div(Accumulator::COLUMNS, SHARING)];

  // `first_row` is the place of the thread's first row among the stage's scales.
  WS_INLINE void read(const StageNotes& notes, uint32 first_row, const Accumulator& sums) {
    const float* const own = notes.a_scales + first_row;
#pragma unroll
    for (int r = 0; r < Accumulator::ROWS; ++r)
      rows[r] = A_SCALES == Scales::block ? own[Accumulator::row_offset(r)] : 1.0f;
#pragma unroll
    for (int i = 0; i < MATRICES * Accumulator::COLUMNS / SHARING; ++i) {
      const int matrix = i % MATRICES, c = i / MATRICES;
      const int slab_run = (sums.warpgroup * GROUP_TALL + c * wgmma::ROWS) / RUN;
      const int run = RUN == 1 ? sums.column(c) : SWAPPED ? slab_run : c;
      columns[matrix][c] = B_BLOCK_ROWS > 0 ? notes.b_scales[matrix * RUNS + run] : 1.0f;
    }
  }

  WS_INLINE void add(const wgmma::Accumulators& partial, int part, Accumulator& sums) const {
#pragma unroll
    for (int i = 0; i < PART_SIZE; ++i) {
      const Accumulator::Place at = Accumulator::place_of(part * PART_SIZE + i);
      const float scale = rows[at.r] * columns[at.matrix][at.c / SHARING];
      sums.values[part * PART_SIZE + i] += scale * partial[i];
    }
  }
};

// Large tiles go stage by stage and part by part. While one warpgroup adds, the other has the
// tensor cores.
WS_INLINE void promote_in_parts(Shared& shared, Ring& ring, StageOperands first, uint32 first_row,
                                Accumulator& sums) {
  const Steps steps;
  wgmma::Accumulators partial;
  bool is_full = true;
#pragma unroll 1
  for (int step = steps.first; step < steps.end; ++step) {
    if (!is_full) shared.full[ring.stage].wait(ring.parity);
    const StageOperands operands = first.in_stage(ring.stage);
    StageScales scales;
    scales.read(shared.notes[ring.stage], first_row, sums);
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
      wgmma::begin();
      operands.multiply(partial, part, false);
      wgmma::commit();
      wgmma::await(partial);
      if (part == PARTS - 1) {
        release_stage(shared, ring.stage);
        ring.advance();
        // Asked now, so that the answer arrives during the additions.
        is_full = shared.full[ring.stage].has_passed(ring.parity);
      }
      scales.add(partial, part, sums);
    }
  }
}

// A small tile's stage is mostly latency, which COUNT stages in flight share.
template <int COUNT>
WS_INLINE void promote_together(Shared& shared, Ring& ring, StageOperands first, uint32 first_row,
                                Accumulator& sums) {
  wgmma::Accumulators partials[COUNT][PARTS];
  StageScales scales[COUNT];
  uint32 stages[COUNT];
#pragma unroll
  for (int i = 0; i < COUNT; ++i, ring.advance()) {
    const StageOperands operands = first.in_stage(ring.stage);
    stages[i] = ring.stage;
    shared.full[ring.stage].wait(ring.parity);
    scales[i].read(shared.notes[ring.stage], first_row, sums);
    wgmma::begin();
#pragma unroll
    for (int part = 0; part < PARTS; ++part) operands.multiply(partials[i][part], part, false);
    wgmma::commit();
  }
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
#pragma unroll
    for (int part = 0; part < PARTS; ++part)
      i + 1 < COUNT ? wgmma::await<1>(partials[i][part]) : wgmma::await<0>(partials[i][part]);
    release_stage(shared, stages[i]);
#pragma unroll
    for (int part = 0; part < PARTS; ++part) scales[i].add(partials[i][part], part, sums);
  }
}

// FP8: the tensor cores keep too few bits for a long sum, so each stage is multiplied alone, then
// scaled and added in FP32.
WS_INLINE void multiply_and_promote(Shared& shared, Ring& ring, StageOperands first,
                                    const Tile& tile, Accumulator& sums) {
  const uint32 first_row = held(scales_before(tile) + sums.row(0));
  if constexpr (STAGES >= 6 && Accumulator::SIZE <= (MATH_GROUPS == 1 && !SWAPPED ? 48 : 32)) {
    const Steps steps;
    int left = steps.end - steps.first;
#pragma unroll 1
    for (; left >= 2; left -= 2) promote_together<2>(shared, ring, first, first_row, sums);
    if (left > 0) promote_together<1>(shared, ring, first, first_row, sums);
  } else {
    promote_in_parts(shared, ring, first, first_row, sums);
  }
}

// Adds this block's share of the tile's product to `sums`.
template <class Format = WeightFormat>
WS_INLINE void multiply_tile(Shared& shared, Ring& ring, const Tile& tile, Accumulator& sums) {
  const StageOperands first = StageOperands::of_first_stage(shared, sums.warpgroup);
  if constexpr (Format::IS_PACKED)
    decode_and_multiply<Format>(shared, ring, first.wide, sums,
                                [&](uint32 stage) { release_stage(shared, stage); });
  else if constexpr (is_fp8<In>)
    multiply_and_promote(shared, ring, first, tile, sums);
  else
    multiply_in_place(shared, ring, first, sums);
}
