// How a tile's accumulators are spread over the consumer threads once they have left tensor memory:
// a thread has one row, and each of the two warpgroups has half of the columns.
#pragma once
#include "gemm/sm_100a/widened.cuh"
#include "gemm/tile.cuh"

constexpr int CONSUMER_GROUPS = 2;
constexpr int CONSUMER_THREADS = CONSUMER_GROUPS * WARPGROUP_SIZE;
constexpr int CONSUMER_WARPS = CONSUMER_THREADS / WARP_SIZE;

static_assert(TILE_M == tcgen05::ROWS && TILE_N % 32 == 0,
              "a tile is 128 rows by a multiple of 32");
static_assert(MATRICES * TILE_N == tcgen05::COLUMNS,
              "MMA_N is the tile's width, gate and up together");
static_assert(IS_PACKED == USES_SCALED_MMA,
              "this target multiplies 16-bit rows by packed weights in gemm_warp");
static_assert(!USES_SCALED_MMA || tcgen05::COLUMNS % 128 == 0,
              "scales come in panels of 128 columns");
static_assert(!SWAPPED && CLUSTER == 1 && STORE_PASSES == 1 && !GATHERED && BLOCKS_PER_SM == 1,
              "this target has only the plain form");

// See epilogue.cuh and tma/store.cuh for the interface.
struct Finished {
  static constexpr int ROWS = 1;
  static constexpr int COLUMNS = TILE_N / CONSUMER_GROUPS;
  static constexpr int TEAMS = 1;
  static constexpr int TEAM_THREADS = CONSUMER_THREADS;
  static constexpr int TEAM_ROWS = TILE_M;
  static constexpr bool HOLDS_MATRICES = false;

  int warpgroup;
  float values[MATRICES][COLUMNS];

  WS_INLINE float& at(int matrix, int, int c) { return values[matrix][c]; }
  WS_INLINE int row(int) const { return thread_index() % WARPGROUP_SIZE; }
  WS_INLINE int column(int c) const { return warpgroup * COLUMNS + c; }
  static WS_INLINE constexpr int row_offset(int) { return 0; }
  static WS_INLINE constexpr int column_offset(int c) { return c; }
  WS_INLINE bool is_row_leader() const { return warpgroup == 0; }

  WS_INLINE void max_along_rows(float (&largest)[ROWS], float* scratch) const {
    scratch[thread_index()] = largest[0];
    sync_team();
    largest[0] = max_of(largest[0], scratch[thread_index() ^ WARPGROUP_SIZE]);
  }

  WS_INLINE int team() const { return 0; }
  WS_INLINE void sync_team() const { sync_threads<TEAM_THREADS>(1); }
  static WS_INLINE int team_rows(const Tile& tile, int) { return tile.rows; }
};

constexpr int ROW_MAXIMA = WRITES_SCALES ? CONSUMER_THREADS : 4;
// The tensor cores let go of a stage, and so do the consumer warps if they need its scales.
constexpr int STAGE_READERS = 1 + (LOADS_SCALES ? CONSUMER_WARPS : 0);

// Two buffers in tensor memory: the tensor cores fill one while the consumer warps drain the other.
// The widest would leave no room for scales, so FP8 times MXFP4 then has one.
constexpr int BUFFERS = USES_SCALED_MMA && tcgen05::COLUMNS > 128 ? 1 : 2;

struct LoopState {
  // Free once their buffer is drained.
  Either<USES_SCALED_MMA, Widened, uint8> weights[BUFFERS];
  // Set in a tile's first buffer. Negative rows mean that no tile follows.
  Tile tiles[2];
  // Two arrivals: the tensor cores', and the issuing thread's, which publishes the tile.
  Barrier filled[2];
  Barrier drained[2];
  uint32 memory;

  WS_INLINE void init() {
    for (int buffer = 0; buffer < 2; ++buffer) {
      filled[buffer].init(2);
      drained[buffer].init(CONSUMER_WARPS);
    }
  }

  WS_INLINE void end() {
    for (int buffer = 0; buffer < 2; ++buffer) {
      filled[buffer].end();
      drained[buffer].end();
    }
  }
};
