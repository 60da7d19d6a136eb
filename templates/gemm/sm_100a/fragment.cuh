// How a tile's accumulators are spread over the consumer threads once they have left tensor memory.
// A thread has one lane, which is a token, or a channel if the tile is swapped. Each of the two
// warpgroups has half of the other side.
#pragma once
#include "gemm/sm_100a/stage.cuh"

constexpr int CONSUMER_GROUPS = 2;
constexpr int CONSUMER_THREADS = CONSUMER_GROUPS * WARPGROUP_SIZE;
constexpr int CONSUMER_WARPS = CONSUMER_THREADS / WARP_SIZE;

// One matrix's columns in tensor memory.
constexpr int SIDE = SWAPPED ? TILE_M : TILE_N;

static_assert(
    (SWAPPED ? TILE_N : TILE_M) == tcgen05::ROWS && SIDE % (SWAPPED ? 16 : 32 * STORE_PASSES) == 0,
    "a tile is 128 rows by a multiple of 32 for each pass, or swapped, a multiple of 16 by 128");
static_assert((SWAPPED ? TILE_M : WEIGHT_ROWS) == tcgen05::COLUMNS,
              "MMA_N is the tile's width, gate and up together, or a swapped tile's height");
static_assert(IS_PACKED == USES_SCALED_MMA,
              "this target multiplies 16-bit rows by packed weights in gemm_warp");
static_assert(PAIR != Pair::share_a && !GATHERED && !IS_FLEXIBLE && BLOCKS_PER_SM == 1,
              "this target has no tiles that share rows, gather, or are flexible or compact");
static_assert(SWAPPED ? PAIR == Pair::none && STORE_PASSES == 1 && TILE_M <= 128 : SPLIT_K == 1,
              "only a swapped tile can be split, and only another paired or stored in passes");

// See epilogue.cuh and tma/store.cuh for the interface.
struct Finished {
  static constexpr int COUNT = SIDE / CONSUMER_GROUPS;
  static constexpr int ROWS = SWAPPED ? COUNT : 1;
  static constexpr int COLUMNS = SWAPPED ? 1 : COUNT;
  static constexpr int TEAMS = 1;
  static constexpr int TEAM_THREADS = CONSUMER_THREADS;
  static constexpr int TEAM_ROWS = TILE_M;
  static constexpr bool HOLDS_MATRICES = false;

  int warpgroup;
  float values[MATRICES][COUNT];

  static WS_INLINE int lane() { return thread_index() % WARPGROUP_SIZE; }
  // The warpgroups share each pass of the store.
  static WS_INLINE constexpr int offset(int i) {
    return i / PER_PASS * PER_PASS * CONSUMER_GROUPS + i % PER_PASS;
  }
  WS_INLINE int along_side(int i) const { return warpgroup * PER_PASS + offset(i); }

  WS_INLINE float& at(int matrix, int r, int c) { return values[matrix][SWAPPED ? r : c]; }
  WS_INLINE int row(int r) const { return SWAPPED ? along_side(r) : lane(); }
  WS_INLINE int column(int c) const { return SWAPPED ? lane() : along_side(c); }
  static WS_INLINE constexpr int row_offset(int r) { return SWAPPED ? offset(r) : 0; }
  static WS_INLINE constexpr int column_offset(int c) { return SWAPPED ? 0 : offset(c); }
  WS_INLINE bool is_row_leader() const { return (SWAPPED ? lane() : warpgroup) == 0; }

  WS_INLINE void max_along_rows(float (&largest)[ROWS], float* scratch) const {
    if constexpr (SWAPPED) {
      Vector<float, 4>* const of_rows = reinterpret_cast<Vector<float, 4>*>(scratch) + row(0);
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
        // Magnitudes keep their order as whole numbers.
        const float of_warp = bit_cast<float>(warp_max(bit_cast<uint32>(largest[r])));
        if (lane_index() == 0) of_rows[r].at[lane() / WARP_SIZE] = of_warp;
      }
      sync_team();
#pragma unroll
      for (int r = 0; r < ROWS; ++r) {
        const Vector<float, 4> four = of_rows[r];
        largest[r] = max_of(max_of(four.at[0], four.at[1]), max_of(four.at[2], four.at[3]));
      }
    } else {
      scratch[thread_index()] = largest[0];
      sync_team();
      largest[0] = max_of(largest[0], scratch[thread_index() ^ WARPGROUP_SIZE]);
    }
  }

  WS_INLINE int team() const { return 0; }
  WS_INLINE void sync_team() const { sync_threads<TEAM_THREADS>(1); }
  static WS_INLINE int team_rows(const Tile& tile, int) { return tile.rows; }

  static constexpr int PER_PASS = COUNT / STORE_PASSES;
};

constexpr int ROW_MAXIMA = !WRITES_SCALES ? 4 : SWAPPED ? 4 * TILE_M : CONSUMER_THREADS;
// The tensor cores let go of a stage, and so do the consumer warps if they need its scales.
constexpr int STAGE_READERS = 1 + (PROMOTES ? CONSUMER_WARPS : 0);
// Blocks of a cluster signal each other's barriers from their start to their end.
constexpr bool SIGNALS_CLUSTER = CLUSTER > 1;
// A warp brings the scales that the instruction applies; see code_scales.cuh.
constexpr int CODE_SCALE_WARPS = IS_PACKED;

// Two buffers in tensor memory: the tensor cores fill one while the consumer warps drain the other.
// The widest leave no room for scales, and then there is one.
constexpr int BUFFER_COLUMNS = MATRICES * SIDE;
constexpr int SCALE_COLUMNS = IS_BLOCK_SCALED ? PANEL_SETS * Panels::COLUMNS : 0;
constexpr int BUFFERS = 2 * BUFFER_COLUMNS + SCALE_COLUMNS <= tcgen05::MEMORY_COLUMNS ? 2 : 1;

struct alignas(16) LoopState {
  static constexpr int FORWARDED = tcgen05::BLOCKS == 2 ? 16 : 1;

  // For the first block of a split: the others' sums, four of a thread at a time.
  Vector<float, 4> inbox[ws::max((SPLIT_K - 1) * TILE_M * WEIGHT_ROWS / 4, 1)];
  // Set in a tile's first buffer. Negative rows mean that no tile follows.
  Tile tiles[2];
  // Two arrivals: the tensor cores', and the issuing thread's, which publishes the tile.
  Barrier filled[2];
  Barrier drained[2];
  // For the first block of a pair: the second has the stage, and room for its sums.
  Barrier forwarded[FORWARDED];
  // The other block of a pair is done with tensor memory.
  Barrier peer_ended;
  // Of a split: the inbox is full, and it has been read.
  Barrier received, inbox_read;
  uint32 memory;

  template <class Visit>
  WS_INLINE void for_each_barrier(Visit visit) {
    for (int buffer = 0; buffer < 2; ++buffer) {
      visit(filled[buffer], 2);
      visit(drained[buffer], CONSUMER_WARPS);
    }
    if constexpr (tcgen05::BLOCKS == 2) {
      for (Barrier& barrier : forwarded) visit(barrier, 1);
      visit(peer_ended, 1);
    }
    if constexpr (SPLIT_K > 1) {
      visit(received, 1);
      visit(inbox_read, CONSUMER_WARPS);
    }
  }

  WS_INLINE void init() {
    for_each_barrier([](Barrier& barrier, int arrivals) { barrier.init(arrivals); });
  }

  WS_INLINE void end() {
    for_each_barrier([](Barrier& barrier, int) { barrier.end(); });
  }
};
