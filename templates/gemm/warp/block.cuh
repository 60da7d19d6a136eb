// What one block of gemm_warp.cu does.
#pragma once
#include "gemm/hooks.cuh"
#include "gemm/problem.cuh"

// clang-format off
constexpr int WARPS_M = {{WARPS_M}};
constexpr int WARPS_N = {{WARPS_N}};
constexpr int BLOCKS_PER_SM = {{BLOCKS_PER_SM}};
constexpr bool MAY_SPLIT = {{MAY_SPLIT}};
// clang-format on
constexpr Pair PAIR = Pair::none;
constexpr int SPLIT_K = 1;
constexpr int ROW_STEPS = 1;
constexpr bool USES_TMA = false;
[[maybe_unused]] constexpr int SPARE_WARPS = 0;

#include "gemm/epilogue.cuh"
#include "gemm/staging.cuh"
#include "gemm/warp/split_k.cuh"
// clang-format off
#include "gemm/{{LOOP}}/main_loop.cuh"
// clang-format on

// The results pass through the memory of the stages, so many rows at a time.
WS_CONSTEXPR int rows_that_fit(int rows) {
  return rows * TILE_N * sizeof(Out) <= SHARED_BYTES ? rows : rows_that_fit(rows / 2);
}
constexpr int PASS_ROWS = rows_that_fit(TILE_M);
static_assert(PASS_ROWS >= 16 && TILE_M % PASS_ROWS == 0,
              "SHARED_BYTES cannot hold an atom's rows of results");

template <class Hooks>
WS_INLINE void store_tile(uint8* memory, Fragment& acc, const Tile& tile, const View<Out>& out,
                          bool is_aligned, const Hooks& hooks) {
  const Staging<PASS_ROWS, TILE_N> staging{memory};
  // Addresses that were worked out before the loop would take registers from the GEMM.
  const int first_column = fresh(acc.column(0));
#pragma unroll
  for (int skipped = 0; skipped < TILE_M; skipped += PASS_ROWS) {
    if (skipped > 0 && skipped >= tile.rows) break;
#pragma unroll
    for (int r = 0; r < Fragment::ROWS; ++r) {
      const uint32 row = (Hooks::SCATTERS ? fresh(acc.row(r)) : acc.row(r)) - skipped;
      if (PASS_ROWS < TILE_M && row >= PASS_ROWS) continue;
#pragma unroll
      for (int c = 0; c < Fragment::COLUMNS; c += 2)
        staging.at<Vector<Out, 2>>(row, first_column + acc.column_offset(c)) = pair_at(acc, r, c);
    }
    sync_block();
    const int first_row = tile.first_row + skipped, rows = ws::min(tile.rows - skipped, PASS_ROWS);
    if constexpr (Hooks::SCATTERS)
      staging.scatter<THREADS>(hooks, first_row, tile.first_column, rows);
    else
      staging.copy_out<THREADS>(out, is_aligned, tile.batch(), first_row, tile.first_column, 0,
                                rows, acc.thread);
    sync_block();
  }
}

// clang-format off
template <class Hooks>
WS_INLINE void run_gemm(uint8* memory, Hooks& hooks, {{references}}) {
  // clang-format on
  const Operands operands{a, b, up, a_scales, b_scales, up_scales};
  const Epilogue epilogue{a_scales,  b_scales, up_scales, out_scales, b_bias, up_bias,
                          bias_type, alpha,    limit,     nullptr,    0};

  const GroupTable table{groups, group_count, nullptr, group_count};
  TileScheduler scheduler{table, m, TILE_M};
  Split<Hooks> split(hooks, partials, parts, adds_parts);
  // A part of the fused layer then tells other blocks of its tiles.
  const auto settle = [] {
    await_own_writes();
    sync_block();
  };
  for (Tile tile; scheduler.next(split, tile);) {
    if (hooks.may_lack_rows(tile.group)) hooks.await_rows(tile.group);
    hooks.begin_tile(tile, settle);
    Fragment acc = {};
    epilogue.prepare(acc, tile, hooks);
    if (split.multiplies())
      multiply_tile(reinterpret_cast<Stage*>(memory), operands, tile, split.k_blocks(), acc);
    else
      split.add(acc, tile);
    if (split.finishes()) {
      epilogue.apply(acc, tile, reinterpret_cast<float*>(memory), hooks);
      store_tile(memory, acc, tile, out, out_is_aligned, hooks);
    } else {
      split.write(acc, tile);
    }
  }
  if constexpr (Hooks::IS_PART && !Hooks::IS_LAST) settle();
  hooks.end_tiles();
}
