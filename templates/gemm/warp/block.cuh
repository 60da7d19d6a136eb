// What one block of gemm_warp.cu does.
#pragma once
#include "gemm/hooks.cuh"
#include "gemm/problem.cuh"

// clang-format off
constexpr int WARPS_M = {{WARPS_M}};
constexpr int WARPS_N = {{WARPS_N}};
constexpr int BLOCKS_PER_SM = {{BLOCKS_PER_SM}};
// clang-format on
constexpr Pair PAIR = Pair::none;
constexpr int SPLIT_K = 1;
constexpr int ROW_STEPS = 1;
constexpr bool USES_TMA = false;
[[maybe_unused]] constexpr int SPARE_WARPS = 0;

#include "gemm/epilogue.cuh"
#include "gemm/scheduler.cuh"
#include "gemm/staging.cuh"
#include "gemm/warp/main_loop.cuh"

// The results pass through the memory of the stages.
static_assert(TILE_M * TILE_N * sizeof(Out) <= SHARED_BYTES,
              "SHARED_BYTES cannot hold a tile's results");

// clang-format off
template <class Hooks>
WS_INLINE void run_gemm(uint8* memory, Hooks& hooks, {{references}}) {
  // clang-format on
  const Operands operands{a, b, up, a_scales, b_scales, up_scales};
  const Epilogue epilogue{a_scales,  b_scales, up_scales, out_scales, b_bias, up_bias,
                          bias_type, alpha,    limit,     nullptr,    0};
  const Staging<TILE_M, TILE_N> staging{memory};

  const GroupTable table{groups, group_count, nullptr, group_count};
  TileScheduler scheduler{table, m, TILE_M};
  StaticSchedule<Hooks> schedule{hooks};
  // A part of the fused layer then tells other blocks of its tiles.
  const auto settle = [] {
    await_own_writes();
    sync_block();
  };
  for (Tile tile; scheduler.next(schedule, tile);) {
    if (hooks.may_lack_rows(tile.group)) hooks.await_rows(tile.group);
    hooks.begin_tile(tile, settle);
    Fragment acc = {};
    epilogue.prepare(acc, tile, hooks);
    multiply_tile(reinterpret_cast<Stage*>(memory), operands, tile, acc);
    epilogue.apply(acc, tile, reinterpret_cast<float*>(memory), hooks);
    // Addresses that were worked out before the loop would take registers from the GEMM.
    const int first_column = fresh(acc.column(0));
#pragma unroll
    for (int i = 0; i < Fragment::ROWS * Fragment::COLUMNS; i += 2) {
      const int r = i / Fragment::COLUMNS, c = i % Fragment::COLUMNS;
      const int row = Hooks::SCATTERS ? fresh(acc.row(r)) : acc.row(r);
      staging.at<Vector<Out, 2>>(row, first_column + acc.column_offset(c)) = pair_at(acc, r, c);
    }
    sync_block();
    if constexpr (Hooks::SCATTERS)
      staging.scatter<THREADS>(hooks, tile.first_row, tile.first_column, tile.rows);
    else
      staging.copy_out<THREADS>(out, out_is_aligned, tile.batch(), tile.first_row,
                                tile.first_column, 0, tile.rows);
    sync_block();
  }
  if constexpr (Hooks::IS_PART && !Hooks::IS_LAST) settle();
  hooks.end_tiles();
}
