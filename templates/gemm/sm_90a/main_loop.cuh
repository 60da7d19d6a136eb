// The consumer warpgroups' side of the pipeline: multiplies stages as they arrive.
#pragma once
#include "gemm/sm_90a/packed_fp8.cuh"
#include "gemm/tma/pipeline.cuh"

// Waits for the next tile's first stage. False when there is none.
WS_INLINE bool receive_tile(Shared& shared, const PipelineState& pipeline, Tile& tile) {
  shared.full[pipeline.stage].wait(pipeline.phase);
  tile = shared.metadata[pipeline.stage].tile;
  // The shuffle shows the assembler that a warp branches as one on this value.
  tile.rows = ws::shuffle(tile.rows, 0);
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
WS_INLINE void skip_tile(Shared& shared, PipelineState& pipeline) {
#pragma unroll 1
  for (int k_block = 0; k_block < K_BLOCKS; ++k_block, pipeline.advance()) {
    shared.full[pipeline.stage].wait(pipeline.phase);
    release_stage(shared, pipeline.stage);
  }
}

// A warpgroup's accumulators come in parts of one instruction's size: each MMA tile, in steps along
// N.
constexpr int N_STEPS = Accumulator::N_SIDE / wgmma::COLUMNS;
constexpr int PARTS = Accumulator::MMA_TILES * N_STEPS;
constexpr int PART_SIZE = wgmma::COLUMNS / 2;

// Where a warpgroup's operands lie in one stage.
struct StageOperands {
  wgmma::Operand m_side, n_side;

  // The shuffles keep the assembler from working these out again after every barrier.
  static WS_INLINE StageOperands of_first_stage(const Shared& shared, int warpgroup) {
    const wgmma::Operand a = wgmma::Operand::at(shared.stages);
    const wgmma::Operand b = a + sizeof(Stage::a);
    const wgmma::Operand m_side = (SWAPPED ? b : a) + warpgroup * GROUP_M * ROW_BYTES;
    return {ws::shuffle(m_side, 0), ws::shuffle(SWAPPED ? a : b, 0)};
  }

  WS_INLINE StageOperands in_stage(uint32 stage) const {
    const uint32 sixteenths = stage * static_cast<uint32>(sizeof(Stage) / 16);
    return {m_side.sixteenths + sixteenths, n_side.sixteenths + sixteenths};
  }

  // Starts one part's instructions for the whole k-block.
  template <int SIZE>
  WS_INLINE void multiply(float (&d)[SIZE], int part, bool accumulate) const {
    constexpr int MMA_TILES_PER_MATRIX = ceil_div(GROUP_M, wgmma::ROWS);
    const int mma_tile = part / N_STEPS;
    const int m_row =
        mma_tile / MMA_TILES_PER_MATRIX * TILE_N + mma_tile % MMA_TILES_PER_MATRIX * wgmma::ROWS;
    const int n_row = part % N_STEPS * wgmma::COLUMNS;
#pragma unroll
    for (int k_byte = 0; k_byte < ROW_BYTES; k_byte += wgmma::MMA_K_BYTES)
      wgmma::multiply(d, m_side + (m_row * ROW_BYTES + k_byte),
                      n_side + (n_row * ROW_BYTES + k_byte), accumulate || k_byte > 0);
  }
};

// 16-bit operands: the tensor cores accumulate, and one stage is always in flight.
template <class Choice>
WS_INLINE void multiply_in_place(Shared& shared, PipelineState& pipeline, StageOperands first,
                                 int rows, Accumulator& acc) {
  const KBlocks k_blocks;
  uint32 previous = 0;
#pragma unroll 1
  for (int k_block = k_blocks.first; k_block < k_blocks.end; ++k_block, pipeline.advance()) {
    const StageOperands operands = first.in_stage(pipeline.stage);
    shared.full[pipeline.stage].wait(pipeline.phase);
    Choice::choose(rows, [&](auto width) {
      wgmma::fence();
#pragma unroll
      for (int part = 0; part < PARTS; ++part)
        operands.multiply(acc.part<width.COLUMNS>(part), part, true);
      wgmma::commit();
    });
    wgmma::await_older();
    if (k_block > k_blocks.first) release_stage(shared, previous);
    previous = pipeline.stage;
  }
#pragma unroll
  for (int part = 0; part < PARTS; ++part) wgmma::await(acc.part<Choice::COLUMNS>(part));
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
  WS_INLINE void read(const StageMetadata& metadata, uint32 first_row, const Accumulator& acc) {
    const float* const own = metadata.a_scales + first_row;
#pragma unroll
    for (int r = 0; r < Accumulator::ROWS; ++r)
      rows[r] = A_SCALES == Scales::block ? own[Accumulator::row_offset(r)] : 1.0f;
#pragma unroll
    for (int i = 0; i < MATRICES * Accumulator::COLUMNS / SHARING; ++i) {
      const int matrix = i % MATRICES, c = i / MATRICES;
      const int mma_tile_run = (acc.warpgroup * GROUP_M + c * wgmma::ROWS) / RUN;
      const int run = RUN == 1 ? acc.column(c) : SWAPPED ? mma_tile_run : c;
      columns[matrix][c] = B_BLOCK_ROWS > 0 ? metadata.b_scales[matrix * RUNS + run] : 1.0f;
    }
  }

  WS_INLINE void add(const wgmma::Accumulators& partial, int part, Accumulator& acc) const {
#pragma unroll
    for (int i = 0; i < PART_SIZE; ++i) {
      const Accumulator::Place at = Accumulator::place_of(part * PART_SIZE + i);
      const float scale = rows[at.r] * columns[at.matrix][at.c / SHARING];
      acc.values[part * PART_SIZE + i] += scale * partial[i];
    }
  }
};

// Large tiles go stage by stage and part by part. While one warpgroup adds, the other has the
// tensor cores.
WS_INLINE void promote_in_parts(Shared& shared, PipelineState& pipeline, StageOperands first,
                                uint32 first_row, Accumulator& acc) {
  const KBlocks k_blocks;
  wgmma::Accumulators partial;
  bool is_full = true;
#pragma unroll 1
  for (int k_block = k_blocks.first; k_block < k_blocks.end; ++k_block) {
    if (!is_full) shared.full[pipeline.stage].wait(pipeline.phase);
    const StageOperands operands = first.in_stage(pipeline.stage);
    StageScales scales;
    scales.read(shared.metadata[pipeline.stage], first_row, acc);
#pragma unroll
    for (int part = 0; part < PARTS; ++part) {
      wgmma::fence();
      operands.multiply(partial, part, false);
      wgmma::commit();
      wgmma::await(partial);
      if (part == PARTS - 1) {
        release_stage(shared, pipeline.stage);
        pipeline.advance();
        // Asked now, so that the answer arrives during the additions.
        is_full = shared.full[pipeline.stage].has_passed(pipeline.phase);
      }
      scales.add(partial, part, acc);
    }
  }
}

// A small tile's stage is mostly latency, which COUNT stages in flight share.
template <int COUNT>
WS_INLINE void promote_together(Shared& shared, PipelineState& pipeline, StageOperands first,
                                uint32 first_row, Accumulator& acc) {
  wgmma::Accumulators partials[COUNT][PARTS];
  StageScales scales[COUNT];
  uint32 stages[COUNT];
#pragma unroll
  for (int i = 0; i < COUNT; ++i, pipeline.advance()) {
    const StageOperands operands = first.in_stage(pipeline.stage);
    stages[i] = pipeline.stage;
    shared.full[pipeline.stage].wait(pipeline.phase);
    scales[i].read(shared.metadata[pipeline.stage], first_row, acc);
    wgmma::fence();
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
    for (int part = 0; part < PARTS; ++part) scales[i].add(partials[i][part], part, acc);
  }
}

// FP8: the tensor cores keep too few bits for a long sum, so each stage is multiplied alone, then
// scaled and added in FP32.
WS_INLINE void multiply_and_promote(Shared& shared, PipelineState& pipeline, StageOperands first,
                                    const Tile& tile, Accumulator& acc) {
  const uint32 first_row = held(scales_before(tile) + acc.row(0));
  if constexpr (STAGES >= 6 && Accumulator::SIZE <= (CONSUMER_GROUPS == 1 && !SWAPPED ? 48 : 32)) {
    const KBlocks k_blocks;
    int left = k_blocks.end - k_blocks.first;
#pragma unroll 1
    for (; left >= 2; left -= 2) promote_together<2>(shared, pipeline, first, first_row, acc);
    if (left > 0) promote_together<1>(shared, pipeline, first, first_row, acc);
  } else {
    promote_in_parts(shared, pipeline, first, first_row, acc);
  }
}

// Adds this block's share of the tile's GEMM to `acc`.
template <class Format = WeightFormat>
WS_INLINE void multiply_tile(Shared& shared, PipelineState& pipeline, const Tile& tile,
                             Accumulator& acc) {
  const StageOperands first = StageOperands::of_first_stage(shared, acc.warpgroup);
  const auto multiply = [&](auto widths) {
    using Choice = decltype(widths);
    const auto release = [&](uint32 stage) { release_stage(shared, stage); };
    if constexpr (is_fp8<typename Format::Decoded>)
      decode_and_promote<Format, Choice::COLUMNS>(
          shared, pipeline, first.n_side, held(scales_before(tile) + acc.row(0)), acc, release);
    else if constexpr (Format::IS_PACKED)
      decode_and_multiply<Format, Choice>(shared, pipeline, first.n_side, tile.rows, acc, release);
    else if constexpr (is_fp8<In>)
      multiply_and_promote(shared, pipeline, first, tile, acc);
    else
      multiply_in_place<Choice>(shared, pipeline, first, tile.rows, acc);
  };
  // A loop for each width makes the assembler copy accumulators, for which a high tile has no
  // registers. Its k-blocks are long enough to hide a choice in each, unless a warpgroup is alone
  // and does not wait for memory. FP8's accumulators are no operands.
  constexpr bool IS_ALONE = GROUPING == Grouping::dense && CONSUMER_GROUPS == 1 &&
                            !Format::IS_PACKED && Accumulator::SIZE <= 64;
  if constexpr (TILE_M <= 64 || is_fp8<In> || IS_ALONE)
    Widths<>::choose(tile.rows, multiply);
  else
    multiply(Widths<>());
}
