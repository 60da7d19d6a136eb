// The pipeline of stages in shared memory, between the producer warps and the consumer warpgroups.
#pragma once
// clang-format off
{{#if (eq target "sm_90a")}}
#include "gemm/sm_90a/fragment.cuh"
{{else}}
#include "gemm/sm_100a/fragment.cuh"
{{/if}}
// clang-format on

// The producers are warps of a further warpgroup, as registers are traded by whole warpgroups.
constexpr int THREADS = CONSUMER_THREADS + WARPGROUP_SIZE;
constexpr bool TRADES_REGISTERS = CONSUMER_GROUPS == 2 && BLOCKS_PER_SM == 1;
// Those that gather keep the tokens of their rows.
constexpr int PRODUCER_REGISTERS = GATHERED ? 56 : 40;
constexpr int CONSUMER_REGISTERS = GATHERED ? 224 : 232;
// What every warp has before the trade.
[[maybe_unused]] constexpr int EVEN_REGISTERS = (PRODUCER_REGISTERS + 2 * CONSUMER_REGISTERS) / 3;

// Barriers of some of the block's threads. Teams use 1 and 2.
enum { STAGES_READ = 3, TILES_WRITTEN, ROLES_ENDED, TILE_FETCHED };

// After the warp that issues the tensor copies comes one for scales. Two more gather the rows of a
// low tile. Those of a high one take all four.
constexpr bool ALL_WARPS_GATHER = GATHERED && TILE_M > 64 && TILE_M % 16 == 0;
constexpr int GATHER_WARPS = ALL_WARPS_GATHER ? 4 : GATHERED ? 2 : 0;
constexpr int PRODUCER_WARPS = ws::min(1 + LOADS_SCALES + GATHER_WARPS + CODE_SCALE_WARPS, 4);
constexpr bool GATHERS_SCALES = GATHERED && A_SCALES == Scales::block;
// One lane arrives for the tensor copies, each lane for its own copies, and one for gathered
// scales.
constexpr int STAGE_WRITERS =
    1 + (LOADS_SCALES + GATHER_WARPS + CODE_SCALE_WARPS) * WARP_SIZE + GATHERS_SCALES;

// A tile need not start on a scale block, so its columns are cut in runs that never cross one.
constexpr int RUN = power_of_two_factor(TILE_N, B_BLOCK_ROWS == 1 ? 1 : SCALE_BLOCK);
constexpr int RUNS = TILE_N / RUN;

// A tensor copy starts on a 16-byte boundary, so it may bring the scales of up to three rows that
// come before a tile.
constexpr bool STARTS_AT_ANY_ROW =
    !GATHERED && (GROUPING == Grouping::ends || GROUPING == Grouping::row_ids);
constexpr int SCALE_ROWS = A_SCALES != Scales::block ? 1 : TILE_M + (STARTS_AT_ANY_ROW ? 4 : 0);
WS_INLINE int scales_before(const Tile& tile) { return STARTS_AT_ANY_ROW ? tile.first_row & 3 : 0; }

static_assert(SCALE_ROWS <= 256, "the scales of a tile do not fit one tensor copy");

// What travels beside a stage.
struct alignas(128) StageMetadata {
  float a_scales[SCALE_ROWS];
  // Set in a tile's first stage. Negative rows mean that no tile follows.
  Tile tile;
  float b_scales[MATRICES * RUNS];
};

// How the index of a tile reaches the producers; see dynamic_schedule.cuh.
constexpr bool MAY_BE_DYNAMIC = GROUPING == Grouping::ends && SPLIT_K == 1;
struct alignas(16) TileBroadcast {
  static constexpr bool IS_SENT = MAY_BE_DYNAMIC && CLUSTER > 1;

  uint32 numbers[4];
  Barrier sent, read;

  WS_INLINE void init() {
    if constexpr (IS_SENT) sent.init(1);
    if constexpr (IS_SENT) read.init(CLUSTER * PRODUCER_WARPS);
  }

  WS_INLINE void end() {
    if constexpr (IS_SENT) sent.end();
    if constexpr (IS_SENT) read.end();
  }
};

constexpr int STAGING_BYTES =
    Finished::TEAMS * Finished::TEAM_ROWS * TILE_N / STORE_PASSES * sizeof(Out);
constexpr int MAX_STAGES = 16;
constexpr int STAGES = ws::min(
    MAX_STAGES, (SHARED_BYTES - STAGING_BYTES - ROW_MAXIMA * 4 -
                 static_cast<int>(sizeof(TileBroadcast) + sizeof(LoopState))) /
                    static_cast<int>(sizeof(Stage) + sizeof(StageMetadata) + 2 * sizeof(Barrier)));

static_assert(STAGES >= 2, "SHARED_BYTES is too small for two stages of this tile");
static_assert(K_BLOCKS >= SPLIT_K, "K is too short to give each block of the split a stage");

struct Shared {
  Stage stages[STAGES];
  uint8 staging[STAGING_BYTES];
  StageMetadata metadata[STAGES];
  alignas(16) float row_maxima[ROW_MAXIMA];
  TileBroadcast broadcast;
  // The producers fill a stage; its readers empty it.
  Barrier full[STAGES];
  Barrier empty[STAGES];
  LoopState loop;

  // Called by one warp.
  WS_INLINE void init_barriers() {
    if (!elected()) return;
#pragma unroll
    for (int stage = 0; stage < STAGES; ++stage) {
      full[stage].init(STAGE_WRITERS);
      empty[stage].init(STAGE_READERS);
    }
    broadcast.init();
    loop.init();
    publish_barriers();
  }

  // Also by one warp, before the memory serves anything else.
  WS_INLINE void end_barriers() {
    if (elected()) {
#pragma unroll
      for (int stage = 0; stage < STAGES; ++stage) {
        full[stage].end();
        empty[stage].end();
      }
      broadcast.end();
      loop.end();
    }
    sync_warp();
  }
};

WS_INLINE void sync_after_setup() {
  if constexpr (SIGNALS_CLUSTER) cluster_arrive();
  sync_block();
  if constexpr (SIGNALS_CLUSTER) cluster_wait();
}

// A position in a pipeline. Each role keeps its own.
template <int LENGTH>
struct PipelineStateOf {
  uint32 stage = 0;
  int phase = 0;

  WS_INLINE void advance() {
    if (++stage == LENGTH) {
      stage = 0;
      phase ^= 1;
    }
  }

  WS_INLINE void advance_by(uint32 k_blocks) {
    phase ^= (stage + k_blocks) / LENGTH % 2;
    stage = (stage + k_blocks) % LENGTH;
  }
};

using PipelineState = PipelineStateOf<STAGES>;

// The stages of a tile that fall to this block.
struct KBlocks {
  int first = SPLIT_K == 1 ? 0 : rank_in_cluster() * K_BLOCKS / SPLIT_K;
  int end = SPLIT_K == 1 ? K_BLOCKS : (rank_in_cluster() + 1) * K_BLOCKS / SPLIT_K;
};
