// How a tile's accumulators are spread over the registers of the consumer warpgroups.
//
// The matrix instruction has M = 64, and an N from 8 to 256. Normally tokens lie along M and
// weights along N. With few tokens the operands are swapped, so that the tokens get the small N.
#pragma once
#include "gemm/sm_90a/stage.cuh"
#include "include/tma.cuh"
#include "include/wgmma.cuh"

constexpr int M_SIDE = SWAPPED ? TILE_N : TILE_M;
constexpr int CONSUMER_GROUPS = M_SIDE == 3 * wgmma::ROWS ? 3 : M_SIDE > wgmma::ROWS ? 2 : 1;
constexpr int CONSUMER_THREADS = CONSUMER_GROUPS * WARPGROUP_SIZE;
constexpr int CONSUMER_WARPS = CONSUMER_THREADS / WARP_SIZE;
// Rows of the M-side operand that one warpgroup takes from each matrix.
constexpr int GROUP_M = M_SIDE / CONSUMER_GROUPS;

// Operands that come from registers can be mixed: each warp then has eight rows of gate and of up.
constexpr bool SHARES_MMA_TILE = IS_PACKED && GATED && M_SIDE == wgmma::ROWS / 2;

static_assert(GROUP_M % wgmma::ROWS == 0 || SHARES_MMA_TILE,
              "the M side of a tile is 64, 128, 192 or 256");
static_assert(CONSUMER_GROUPS < 3 || SWAPPED, "there are barriers for two teams");

static_assert(
    !IS_FLEXIBLE || (SWAPPED && wgmma::COLUMNS == TILE_M && (IS_PACKED || !is_fp8<In>)),
    "a flexible tile is swapped, is one instruction wide and has 16-bit rows or packed weights");

// The instruction's widths, from LOW to HIGH steps.
template <int LOW = 1, int HIGH = ROW_STEPS>
struct Widths {
  static constexpr int COLUMNS = HIGH * wgmma::COLUMNS / ROW_STEPS;

  // Calls `run` with the narrowest one alone that covers so many rows.
  template <class Run>
  static WS_INLINE void choose(int rows, Run run) {
    constexpr int MIDDLE = (LOW + HIGH) / 2;
    if constexpr (LOW == HIGH)
      run(Widths());
    else if (rows <= MIDDLE * ROW_STEP)
      Widths<LOW, MIDDLE>::choose(rows, run);
    else
      Widths<MIDDLE + 1, HIGH>::choose(rows, run);
  }
};

// A thread's part of a tile of TOKENS rows. See epilogue.cuh for the interface.
template <int TOKENS>
struct Fragment {
  // An MMA tile is 64 rows of the M-side operand. Gate and up follow each other on the weights'
  // side.
  static constexpr int MMA_TILES = GROUP_M * (SWAPPED ? MATRICES : 1) / wgmma::ROWS;
  static constexpr int N_SIDE = SWAPPED ? TOKENS : TILE_N * MATRICES;
  static constexpr int SIZE = MMA_TILES * N_SIDE / 2;
  static constexpr int ROWS = SWAPPED ? TOKENS / 4 : 2 * MMA_TILES;
  static constexpr int COLUMNS = SIZE / ROWS / MATRICES;

  // A team is the threads that together hold whole rows of the tile.
  static constexpr int TEAMS = SWAPPED ? 1 : CONSUMER_GROUPS;
  static constexpr int TEAM_THREADS = CONSUMER_THREADS / TEAMS;
  static constexpr int TEAM_ROWS = TOKENS / TEAMS;
  // Whether a warp holds its accumulators as the 8x8 matrices that store_matrices takes.
  static constexpr bool HOLDS_MATRICES = !SWAPPED;

  int warpgroup;
  // MMA tile after MMA tile, each in the order of wgmma::Accumulators.
  float values[SIZE];

  struct Place {
    int matrix, r, c;
  };

  static WS_INLINE constexpr int index_of(int matrix, int r, int c) {
    const int m_side = SWAPPED ? matrix * COLUMNS + c : r;
    const int n_side = SWAPPED ? r : matrix * COLUMNS + c;
    return m_side / 2 * (N_SIDE / 2) + n_side / 2 * 4 + m_side % 2 * 2 + n_side % 2;
  }

  static WS_INLINE constexpr Place place_of(int index) {
    const int m_side = index / (N_SIDE / 2) * 2 + index / 2 % 2;
    const int n_side = index % (N_SIDE / 2) / 4 * 2 + index % 2;
    const int channel = SWAPPED ? m_side : n_side;
    return {channel / COLUMNS, SWAPPED ? n_side : m_side, channel % COLUMNS};
  }

  // Those of the index-th instruction, if it is WIDTH wide.
  template <int WIDTH>
  WS_INLINE wgmma::AccumulatorsOf<WIDTH>& part(int index) {
    return reinterpret_cast<wgmma::AccumulatorsOf<WIDTH>&>(values[index * wgmma::COLUMNS / 2]);
  }

  WS_INLINE float& at(int matrix, int r, int c) { return values[index_of(matrix, r, c)]; }
  WS_INLINE int row(int r) const { return SWAPPED ? along_n(r) : along_m(r); }
  WS_INLINE int column(int c) const { return SWAPPED ? along_m(c) : along_n(c); }

  // row(r) - row(0), which is the same in every thread.
  static WS_INLINE constexpr int row_offset(int r) {
    return SWAPPED ? r / 2 * 8 + r % 2 : r / 2 * wgmma::ROWS + r % 2 * 8;
  }

  static WS_INLINE constexpr int column_offset(int c) {
    return SWAPPED ? c / 2 * wgmma::ROWS + c % 2 * 8 : c / 2 * 8 + c % 2;
  }

  WS_INLINE bool is_row_leader() const {
    return SWAPPED ? thread_index() < 4 : lane_index() % 4 == 0;
  }

  // `scratch` holds TOKENS floats for each warp. The team must synchronise again before it is
  // reused.
  WS_INLINE void max_along_rows(float (&largest)[ROWS], float* scratch) const {
    if constexpr (SWAPPED) {
      max_across_warps<WARP_SIZE / 2>(largest, 0, true, scratch);
    } else {
#pragma unroll
      for (int r = 0; r < ROWS; ++r) largest[r] = max_across_lanes<1, 4>(largest[r]);
    }
  }

  WS_INLINE int team() const { return SWAPPED ? 0 : warpgroup; }
  WS_INLINE void sync_team() const { sync_threads<TEAM_THREADS>(1 + team()); }

  // How many of the team's rows are real; zero or less for none.
  static WS_INLINE int team_rows(const Tile& tile, int warpgroup) {
    return ws::min(tile.rows - (SWAPPED ? 0 : warpgroup * TEAM_ROWS), TEAM_ROWS);
  }

 private:
  // For rows from `first` on, over the lanes that differ in the bits from MASK down to 4, and over
  // all warps. Two lanes each take half of the rows for as long as they can, which spares most
  // shuffles.
  template <int MASK, int COUNT>
  WS_INLINE void max_across_warps(float (&largest)[COUNT], int first, bool writes,
                                  float* scratch) const {
    const bool is_upper = (lane_index() & MASK) != 0;
    if constexpr (MASK < 4) {
      using OfWarps = Vector<float, CONSUMER_WARPS>;
      OfWarps* const rows = reinterpret_cast<OfWarps*>(scratch);
#pragma unroll
      for (int i = 0; i < COUNT; ++i)
        if (writes) rows[row(first + i)].at[thread_index() / WARP_SIZE] = largest[i];
      sync_team();
#pragma unroll
      for (int i = 0; i < COUNT; ++i) {
        const OfWarps all = rows[row(first + i)];
#pragma unroll
        for (int warp = 0; warp < CONSUMER_WARPS; ++warp)
          largest[i] = max_of(largest[i], all.at[warp]);
      }
    } else if constexpr (COUNT % 2 == 1) {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) largest[i] = max_across_lanes<MASK, 2 * MASK>(largest[i]);
      max_across_warps<MASK / 2>(largest, first, writes && !is_upper, scratch);
    } else {
      constexpr int HALF = COUNT / 2;
      float own[HALF];
#pragma unroll
      for (int i = 0; i < HALF; ++i) {
        const float lower = largest[i], upper = largest[HALF + i];
        own[i] = max_of(is_upper ? upper : lower, ws::shuffle_xor(is_upper ? lower : upper, MASK));
      }
      max_across_warps<MASK / 2>(own, first + (is_upper ? HALF : 0), writes, scratch);
#pragma unroll
      for (int i = 0; i < HALF; ++i) {
        const float other = ws::shuffle_xor(own[i], MASK);
        largest[i] = is_upper ? other : own[i];
        largest[HALF + i] = is_upper ? own[i] : other;
      }
    }
  }

  WS_INLINE int along_m(int i) const {
    const int warp = thread_index() % WARPGROUP_SIZE / WARP_SIZE;
    if constexpr (SHARES_MMA_TILE) return warp * 8 + lane_index() / 4;
    return warpgroup * GROUP_M + i / 2 * wgmma::ROWS + warp * 16 + i % 2 * 8 + lane_index() / 4;
  }

  static WS_INLINE int along_n(int i) { return i / 2 * 8 + lane_index() % 4 * 2 + i % 2; }
};

using Accumulator = Fragment<TILE_M>;

static_assert(Accumulator::N_SIDE % wgmma::COLUMNS == 0, "MMA_N must divide the tile's N side");
static_assert(Accumulator::SIZE <= 192, "the tile's accumulators do not fit in registers");

// In a split, this many blocks each finish a share of the tile's rows, eight at the least.
WS_CONSTEXPR int count_finishers() {
  int count = SPLIT_K;
  while (TILE_M / 8 % count != 0) --count;
  return count;
}
constexpr int FINISHERS = count_finishers();

// What the epilogue and the store see.
using Finished = Fragment<TILE_M / FINISHERS>;

constexpr int ROW_MAXIMA = SWAPPED && WRITES_SCALES ? CONSUMER_WARPS * TILE_M / FINISHERS : 4;
// The consumer warps of every block that a stage is copied to.
constexpr int STAGE_READERS = CONSUMER_WARPS * (PAIR == Pair::none ? 1 : 2);
// Whether its blocks signal each other's barriers from their start to their end.
constexpr bool SIGNALS_CLUSTER = PAIR != Pair::none;
constexpr int CODE_SCALE_WARPS = 0;

struct LoopState {
  // Counts the accumulators that arrive from a split.
  Barrier received;

  WS_INLINE void init() {
    if constexpr (SPLIT_K > 1) received.init(1);
  }

  WS_INLINE void end() {
    if constexpr (SPLIT_K > 1) received.end();
  }
};
