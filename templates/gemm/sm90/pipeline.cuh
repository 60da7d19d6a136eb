// The ring of stages in shared memory, between the loader warps and the math warpgroups.
#pragma once
#include "gemm/sm90/fragment.cuh"
#include "include/sm90.cuh"

// The loaders are warps of a further warpgroup, as registers are traded by whole warpgroups.
constexpr int THREADS = MATH_THREADS + wgmma::THREADS;
constexpr bool TRADES_REGISTERS = MATH_GROUPS == 2;
constexpr int LOADER_REGISTERS = 40;
constexpr int MATH_REGISTERS = 232;

// A stage is one swizzled row deep, which for FP8 is also one scale block.
constexpr int ROW_BYTES = 128;
constexpr int STAGE_DEPTH = ROW_BYTES / sizeof(In);
constexpr int STEPS = ceil_div(K, STAGE_DEPTH);

constexpr bool LOADS_SCALES = A_SCALES == Scales::block || B_SCALES == Scales::block;
constexpr int LOADER_WARPS = LOADS_SCALES ? 2 : 1;
// A tile need not start on a scale block, so its columns are cut in runs that never cross one.
constexpr int RUN = power_of_two_factor(TILE_N, SCALE_BLOCK);
constexpr int RUNS = TILE_N / RUN;

struct alignas(1024) Stage {
  uint8 a[TILE_M][ROW_BYTES];
  uint8 b[MATRICES][TILE_N][ROW_BYTES];
};

// A tensor copy starts on a 16-byte boundary, so it may bring the scales of up to three rows that
// come before a tile. Only groups given by their ends start at such rows.
constexpr int SCALE_ROWS =
    A_SCALES != Scales::block ? 1 : TILE_M + (GROUPING == Grouping::ends ? 4 : 0);
WS_INLINE int scales_before(const Tile& tile) {
  return GROUPING == Grouping::ends ? tile.first_row & 3 : 0;
}

static_assert(SCALE_ROWS <= 256, "the scales of a tile do not fit one tensor copy");

// What travels beside a stage.
struct alignas(128) StageNotes {
  float a_scales[SCALE_ROWS];
  // Set in a tile's first stage. Negative rows mean that no tile follows.
  Tile tile;
  float b_scales[MATRICES * RUNS];
};

constexpr int STAGING_BYTES = TILE_M / FINISHERS * TILE_N / STORE_PASSES * sizeof(Out);
constexpr int ROW_MAXIMA = SWAPPED && is_fp8<Out> ? MATH_WARPS * TILE_M / FINISHERS : 4;
constexpr int MAX_STAGES = 16;
constexpr int STAGES =
    lesser(MAX_STAGES,
           (SHARED_BYTES - STAGING_BYTES - ROW_MAXIMA * 4 - static_cast<int>(sizeof(Barrier))) /
               static_cast<int>(sizeof(Stage) + sizeof(StageNotes) + 2 * sizeof(Barrier)));

static_assert(STAGES >= 2, "SHARED_BYTES is too small for two stages of this tile");
static_assert(STEPS >= SPLIT_K, "K is too short to give each block of the split a stage");

struct Shared {
  Stage stages[STAGES];
  uint8 staging[STAGING_BYTES];
  StageNotes notes[STAGES];
  float row_maxima[ROW_MAXIMA];
  // The loaders fill a stage; the math warps of every block that it is copied to empty it.
  Barrier full[STAGES];
  Barrier empty[STAGES];
  // Counts the sums that arrive from a split.
  Barrier received;

  // Called by one warp.
  WS_INLINE void init_barriers() {
    if (!elected()) return;
#pragma unroll
    for (int stage = 0; stage < STAGES; ++stage) {
      full[stage].init(1 + (LOADS_SCALES ? WARP_SIZE : 0));
      empty[stage].init(MATH_WARPS * (PAIR == Pair::none ? 1 : 2));
    }
    if constexpr (SPLIT_K > 1) received.init(1);
    publish_barriers();
  }
};

WS_INLINE void sync_after_setup() {
  if constexpr (PAIR != Pair::none) cluster_arrive();
  sync_block();
  if constexpr (PAIR != Pair::none) cluster_wait();
}

// A position in the ring. Each role keeps its own.
struct Ring {
  uint32 stage = 0;
  int parity = 0;

  WS_INLINE void advance() {
    if (++stage == STAGES) {
      stage = 0;
      parity ^= 1;
    }
  }

  WS_INLINE void advance_by(uint32 steps) {
    parity ^= (stage + steps) / STAGES % 2;
    stage = (stage + steps) % STAGES;
  }
};

// The stages of a tile that fall to this block.
struct Steps {
  int first = SPLIT_K == 1 ? 0 : rank_in_cluster() * STEPS / SPLIT_K;
  int end = SPLIT_K == 1 ? STEPS : (rank_in_cluster() + 1) * STEPS / SPLIT_K;
};
