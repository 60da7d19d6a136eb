// Fetches a tile's rows from wherever their tokens lie, so that a layer needs no sorted copy of
// them. TMA cannot do that on Hopper, so the producer warps copy 16 bytes a thread at a time.
#pragma once
#include "gemm/tma/pipeline.cuh"

static_assert(!GATHERED || (GROUPING == Grouping::ends && PAIR == Pair::none),
              "gathered rows are grouped by their ends, and are not for pairs");
static_assert(!GATHERS_SCALES || is_same<AScale, fp32>, "gathered scales are fp32");

// Where a GEMM's rows lie.
struct Sources {
  const View<const In>& rows;
  int token_count;
  // The token of each row.
  const int32* tokens;

  // Rows past the tile's last repeat it, which costs less than a guard on each copy.
  WS_INLINE uint32 of(const Tile& tile, int row) const {
    return ws::clamp(tokens[tile.first_row + ws::min(row, tile.rows - 1)], 0, token_count - 1);
  }
};

// A thread's share of a tile's rows, if its warp TAKES_PART. The tensor cores leave a warp time for
// few instructions in a k-block, so each copy takes two.
template <bool TAKES_PART>
class GatheredRows {
 public:
  WS_INLINE GatheredRows(const Sources& sources, const Tile& tile) : tile_rows(tile.rows) {
    if constexpr (TAKES_PART) {
#pragma unroll
      for (int round = 0; round < ROUNDS; ++round)
        own_tokens[round] = sources.of(tile, round * ROUND_ROWS + row());
      in_stage = held(row() * ROW_BYTES + (offset() ^ row() % 8 * 16));
      column = reinterpret_cast<const uint8*>(sources.rows.data) + offset() +
               int64{KBlocks().first} * ROW_BYTES;
    }
  }

  // Called for each k-block in turn, once its stage is free.
  WS_INLINE void copy(const Sources& sources, Shared& shared, uint32 stage, int k_block) {
    if constexpr (TAKES_PART) {
      constexpr int TAIL = int64{K} * sizeof(In) - int64{K_BLOCKS - 1} * ROW_BYTES;
      const bool is_whole = TAIL == ROW_BYTES || k_block < K_BLOCKS - 1;
      const int bytes = is_whole ? 16 : ws::clamp(TAIL - offset(), 0, 16);
      // The host keeps this within 32 bits.
      const uint32 pitch = fresh(sources.rows.stride[1] * sizeof(In));
      const uint32 place = opaque(shared_address(shared.stages[stage].a) + in_stage);
#pragma unroll
      for (int round = 0; round < ROUNDS; ++round) {
        const int first = round * ROUND_ROWS;
        if (round > 0 && first % 32 == 0 && first >= tile_rows) break;
        copy_vector_async(place + first * ROW_BYTES, column + uint64{own_tokens[round]} * pitch,
                          bytes);
      }
      column += ROW_BYTES;
      shared.full[stage].arrive_after_copies();
    }
  }

  static WS_INLINE void announce_end(Barrier& full) {
    if constexpr (TAKES_PART) full.arrive();
  }

 private:
  // Eight threads copy a row.
  static constexpr int ROUND_ROWS = ws::max(GATHER_WARPS, 2) * WARP_SIZE / 8;
  static constexpr int ROUNDS = TILE_M / ROUND_ROWS;

  static WS_INLINE int row() { return thread_index() / 8 % ROUND_ROWS; }
  static WS_INLINE int offset() { return thread_index() % 8 * 16; }

  const int tile_rows;
  uint32 own_tokens[ROUNDS];
  uint32 in_stage;
  const uint8* column;
};

// What the other producers do beside their own work.
using SharedGather = GatheredRows<ALL_WARPS_GATHER>;

// A warp that only gathers.
struct GatherProducer {
  Sources sources;

  WS_INLINE void prefetch_weights(const Tile&) const {}

  WS_INLINE void load(Shared& shared, PipelineState& pipeline, const Tile& tile, bool) const {
    const KBlocks k_blocks;
    GatheredRows<GATHERED> rows(sources, tile);
#pragma unroll 1
    for (int k_block = k_blocks.first; k_block < k_blocks.end; ++k_block, pipeline.advance()) {
      shared.empty[pipeline.stage].wait(pipeline.phase ^ 1);
      rows.copy(sources, shared, pipeline.stage, k_block);
    }
  }

  static WS_INLINE void announce_end(Shared& shared, const PipelineState& pipeline) {
    shared.empty[pipeline.stage].wait(pipeline.phase ^ 1);
    shared.full[pipeline.stage].arrive();
  }
};

// The block scales of a tile's tokens, for the warp that brings the scales. A token's are
// contiguous, and padded to 16 bytes. They are read four at a time, as a load for each would take
// as much of the L1 cache's time as the rows do.
class GatheredScales {
 public:
  WS_INLINE GatheredScales(const Sources& sources, const Tile& tile) {
#pragma unroll
    for (int i = 0; i < ROWS; ++i)
      own_tokens[i] = GATHERS_SCALES ? sources.of(tile, i * WARP_SIZE + lane_index()) : 0;
  }

  // Called for each k-block in turn, before its stage is free.
  WS_INLINE void fetch(const View<const AScale>& scales, int k_block) {
    if (!GATHERS_SCALES || (k_block % 4 != 0 && k_block != KBlocks().first)) return;
    const float* const column = reinterpret_cast<const float*>(scales.data) + k_block / 4 * 4;
    const uint32 pitch = fresh(scales.stride[1]);
#pragma unroll
    for (int i = 0; i < ROWS; ++i) quads[i] = load<4>(column + uint64{own_tokens[i]} * pitch);
  }

  WS_INLINE void store(StageMetadata& metadata, int k_block, Barrier& full) const {
    if constexpr (GATHERS_SCALES) {
#pragma unroll
      for (int i = 0; i < ROWS; ++i) {
        const int row = i * WARP_SIZE + lane_index();
        const float* const quad = quads[i].at;
        const float even = k_block & 2 ? quad[2] : quad[0], odd = k_block & 2 ? quad[3] : quad[1];
        if (TILE_M % WARP_SIZE == 0 || row < TILE_M)
          metadata.a_scales[row] = k_block & 1 ? odd : even;
      }
      sync_warp();
      if (lane_index() == 0) full.arrive();
    }
  }

 private:
  static constexpr int ROWS = ceil_div(TILE_M, WARP_SIZE);

  uint32 own_tokens[ROWS];
  Vector<float, 4> quads[ROWS] = {};
};
