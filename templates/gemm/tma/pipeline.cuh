// The ring of stages in shared memory, between the loader warps and the math warpgroups.
#pragma once
// clang-format off
#include "gemm/{{target}}/fragment.cuh"
// clang-format on

// The loaders are warps of a further warpgroup, as registers are traded by whole warpgroups.
constexpr int THREADS = MATH_THREADS + WARPGROUP_SIZE;
constexpr bool TRADES_REGISTERS = MATH_GROUPS == 2;
constexpr int LOADER_REGISTERS = 40;
constexpr int MATH_REGISTERS = 232;
// What every warp has before the trade.
[[maybe_unused]] constexpr int EVEN_REGISTERS = (LOADER_REGISTERS + 2 * MATH_REGISTERS) / 3;

// Barriers of some of the block's threads. Teams use 1 and 2.
enum { STAGES_READ = 3, TILES_WRITTEN, ROLES_ENDED, UNIT_DRAWN };

constexpr int LOADER_WARPS = LOADS_SCALES ? 2 : 1;
// A tile need not start on a scale block, so its columns are cut in runs that never cross one.
constexpr int RUN = power_of_two_factor(TILE_N, B_BLOCK_ROWS == 1 ? 1 : SCALE_BLOCK);
constexpr int RUNS = TILE_N / RUN;

// A tensor copy starts on a 16-byte boundary, so it may bring the scales of up to three rows that
// come before a tile.
constexpr bool STARTS_AT_ANY_ROW = GROUPING == Grouping::ends || GROUPING == Grouping::row_ids;
constexpr int SCALE_ROWS = A_SCALES != Scales::block ? 1 : TILE_M + (STARTS_AT_ANY_ROW ? 4 : 0);
WS_INLINE int scales_before(const Tile& tile) { return STARTS_AT_ANY_ROW ? tile.first_row & 3 : 0; }

static_assert(SCALE_ROWS <= 256, "the scales of a tile do not fit one tensor copy");

// What travels beside a stage.
struct alignas(128) StageNotes {
  float a_scales[SCALE_ROWS];
  // Set in a tile's first stage. Negative rows mean that no tile follows.
  Tile tile;
  float b_scales[MATRICES * RUNS];
};

// How the number of a unit reaches the loaders; see turns.cuh.
constexpr bool MAY_DRAW = GROUPING == Grouping::ends && SPLIT_K == 1;
struct alignas(16) Drawn {
  static constexpr bool IS_SENT = MAY_DRAW && CLUSTER > 1;

  uint32 numbers[4];
  Barrier sent, read;

  WS_INLINE void init() {
    if constexpr (IS_SENT) sent.init(1);
    if constexpr (IS_SENT) read.init(CLUSTER * LOADER_WARPS);
  }

  WS_INLINE void end() {
    if constexpr (IS_SENT) sent.end();
    if constexpr (IS_SENT) read.end();
  }
};

constexpr int STAGING_BYTES =
    Finished::TEAMS * Finished::TEAM_ROWS * TILE_N / STORE_PASSES * sizeof(Out);
constexpr int MAX_STAGES = 16;
constexpr int STAGES =
    lesser(MAX_STAGES,
           (SHARED_BYTES - STAGING_BYTES - ROW_MAXIMA * 4 -
            static_cast<int>(sizeof(Drawn) + sizeof(LoopState)) - (USES_SCALED_MMA ? 1024 : 0)) /
               static_cast<int>(sizeof(Stage) + sizeof(StageNotes) + 2 * sizeof(Barrier)));

static_assert(STAGES >= 2, "SHARED_BYTES is too small for two stages of this tile");
static_assert(STEPS >= SPLIT_K, "K is too short to give each block of the split a stage");

struct Shared {
  Stage stages[STAGES];
  uint8 staging[STAGING_BYTES];
  StageNotes notes[STAGES];
  float row_maxima[ROW_MAXIMA];
  Drawn drawn;
  // The loaders fill a stage; the math warps of every block that it is copied to empty it.
  Barrier full[STAGES];
  Barrier empty[STAGES];
  LoopState loop;

  // Called by one warp.
  WS_INLINE void init_barriers() {
    if (!elected()) return;
#pragma unroll
    for (int stage = 0; stage < STAGES; ++stage) {
      full[stage].init(1 + (LOADS_SCALES ? WARP_SIZE : 0));
      empty[stage].init(STAGE_READERS * (PAIR == Pair::none ? 1 : 2));
    }
    drawn.init();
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
      drawn.end();
      loop.end();
    }
    sync_warp();
  }
};

WS_INLINE void sync_after_setup() {
  if constexpr (PAIR != Pair::none) cluster_arrive();
  sync_block();
  if constexpr (PAIR != Pair::none) cluster_wait();
}

// A position in a ring. Each role keeps its own.
template <int LENGTH>
struct RingOf {
  uint32 stage = 0;
  int parity = 0;

  WS_INLINE void advance() {
    if (++stage == LENGTH) {
      stage = 0;
      parity ^= 1;
    }
  }

  WS_INLINE void advance_by(uint32 steps) {
    parity ^= (stage + steps) / LENGTH % 2;
    stage = (stage + steps) % LENGTH;
  }
};

using Ring = RingOf<STAGES>;

// The stages of a tile that fall to this block.
struct Steps {
  int first = SPLIT_K == 1 ? 0 : rank_in_cluster() * STEPS / SPLIT_K;
  int end = SPLIT_K == 1 ? STEPS : (rank_in_cluster() + 1) * STEPS / SPLIT_K;
};
