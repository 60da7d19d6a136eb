// What one block of gemm_warp.cu does.
#pragma once
#include "gemm/link.cuh"
#include "gemm/problem.cuh"

// clang-format off
constexpr int WARPS_M = {{WARPS_M}};
constexpr int WARPS_N = {{WARPS_N}};
constexpr int BLOCKS_PER_SM = {{BLOCKS_PER_SM}};
// clang-format on
constexpr Pair PAIR = Pair::none;
constexpr int SPLIT_K = 1;
[[maybe_unused]] constexpr int SPARE_WARPS = 0;

#include "gemm/epilogue.cuh"
#include "gemm/scheduler.cuh"
#include "gemm/staging.cuh"
#include "gemm/warp/main_loop.cuh"

// The results pass through the memory of the stages.
static_assert(TILE_M * TILE_N * sizeof(Out) <= SHARED_BYTES,
              "SHARED_BYTES cannot hold a tile's results");

// clang-format off
template <class Link>
WS_INLINE void run_product(uint8* memory, Link& link, {{references}}) {
  // clang-format on
  const Operands operands{a, b, up, a_scales, b_scales, up_scales};
  const Epilogue epilogue{a_scales, b_scales,  up_scales, out_scales, b_bias,
                          up_bias,  bias_type, alpha,     limit};
  const Staging<TILE_M, TILE_N> staging{memory};

  Scheduler scheduler{groups, group_count, m};
  FixedTurns<Link> turns;
  for (Tile tile; scheduler.next(turns, tile);) {
    if (link.may_lack_rows(tile.group)) link.await_rows(tile.group);
    link.begin_tile(tile.group, tile.first_row, tile.rows, [] {});
    epilogue.prepare(tile);
    Fragment sums = {};
    multiply_tile(reinterpret_cast<Stage*>(memory), operands, tile, sums);
    epilogue.apply(sums, tile, reinterpret_cast<float*>(memory));
    // Addresses that were worked out before the loop would take registers from the product.
    const int first_column = fresh(sums.column(0));
#pragma unroll
    for (int i = 0; i < Fragment::ROWS * Fragment::COLUMNS; i += 2) {
      const int r = i / Fragment::COLUMNS, c = i % Fragment::COLUMNS;
      staging.at<Vector<Out, 2>>(sums.row(r), first_column + sums.column_offset(c)) =
          pair_at(sums, r, c);
    }
    sync_block();
    if constexpr (Link::SCATTERS)
      staging.scatter<THREADS>(link, tile.first_row, tile.first_column, tile.rows);
    else
      staging.copy_out<THREADS>(out, out_is_aligned, tile.batch(), tile.first_row,
                                tile.first_column, tile.rows);
    sync_block();
  }
  link.end_tiles();
}
