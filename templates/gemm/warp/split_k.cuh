// A split of K through global memory, for tiles that are too few to fill the device. One launch
// writes each part's sums, and a second adds them from part 0 up and finishes the tiles. So the
// result has the same bits on every run, and no block waits for another.
#pragma once
#include "gemm/scheduler.cuh"
#include "gemm/warp/operands.cuh"

static_assert(!MAY_SPLIT || GROUPING == Grouping::dense, "only a dense GEMM splits K");

// Also the schedule, which deals out each tile once for each part.
template <class Hooks>
class Split {
 public:
  // `partials` is [parts, rows, the tiles' columns of each matrix].
  WS_INLINE Split(const Hooks& hooks, const View<fp32>& partials, int parts, bool adds_parts)
      : schedule{hooks},
        partials(partials),
        parts(MAY_SPLIT ? parts : 1),
        adds_parts(MAY_SPLIT && adds_parts) {}

  WS_INLINE int next() {
    const uint32 index = schedule.next(), count = adds_parts ? 1 : parts;
    part = index % count;
    return index / count;
  }

  WS_INLINE bool multiplies() const { return !adds_parts; }
  WS_INLINE bool finishes() const { return adds_parts || parts == 1; }

  WS_INLINE KRange k_blocks() const {
    const uint32 each = K_BLOCKS / parts, spare = K_BLOCKS % parts;
    const auto start_of = [&](int part) { return part * each + ws::min(part, spare); };
    return {static_cast<int>(start_of(part)), static_cast<int>(start_of(part + 1))};
  }

  WS_INLINE void write(Fragment& acc, const Tile& tile) const {
    for_each_four(acc, tile, [&](int matrix, int r, int c, int row, int column) {
      if (acc.row(r) >= tile.rows) return;
      store(partials.row(part, row) + column,
            Four{acc.at(matrix, r, c), acc.at(matrix, r, c + 1), acc.at(matrix, r, c + 2),
                 acc.at(matrix, r, c + 3)});
    });
  }

  WS_INLINE void add(Fragment& acc, const Tile& tile) const {
    // Parts that a thread has in flight.
    constexpr int BATCH = ws::max(64 / (MATRICES * Fragment::ROWS * Fragment::COLUMNS), 1);
#pragma unroll 1
    for (int first = 0; first < parts; first += BATCH) {
#pragma unroll
      for (int part = first; part < first + BATCH; ++part)
        for_each_four(acc, tile, [&](int matrix, int r, int c, int row, int column) {
          const Four four = load<4>(partials.row(ws::min(part, parts - 1), row) + column);
#pragma unroll
          for (int i = 0; i < 4; ++i) acc.at(matrix, r, c + i) += part < parts ? four.at[i] : 0.0f;
        });
    }
  }

 private:
  using Four = Vector<float, 4>;

  // A thread's four sums of an atom's row lie together, wherever their columns are.
  template <class Visit>
  static WS_INLINE void for_each_four(const Fragment& acc, const Tile& tile, Visit visit) {
    const int own = lane_index() % atom::END_ROW_LANE / atom::FIRST_ROW_LANE;
#pragma unroll
    for (int i = 0; i < MATRICES * Fragment::ROWS * ATOMS_N; ++i) {
      const int matrix = i % MATRICES, j = i / MATRICES % ATOMS_N, r = i / MATRICES / ATOMS_N;
      const int column = tile.first_column + acc.first_column(acc.thread) + 16 * j;
      visit(matrix, r, 4 * j, tile.first_row + ws::min(acc.row(r), tile.rows - 1),
            MATRICES * column + 16 * matrix + 4 * own);
    }
  }

  StaticSchedule<Hooks> schedule;
  const View<fp32>& partials;
  const int parts;
  const bool adds_parts;
  int part = 0;
};
