// A tile of the result. The template defines PAIR, SPLIT_K and ROW_STEPS before it includes this.
#pragma once
#include "gemm/problem.cuh"

// Blocks that work together.
constexpr int CLUSTER = PAIR == Pair::none ? SPLIT_K : 2;

// A flexible tile is only as high as its rows need, in steps of ROW_STEP.
constexpr bool IS_FLEXIBLE = ROW_STEPS > 1;
constexpr int ROW_STEP = TILE_M / ROW_STEPS;

static_assert(TILE_M % (8 * ROW_STEPS) == 0, "a step is a multiple of 8 rows");
static_assert(PAIR == Pair::none || SPLIT_K == 1, "a cluster is a pair or a split, not both");

struct alignas(16) Tile {
  int group;
  int first_row;
  int first_column;
  // Rows that hold real tokens, 0 to TILE_M. Others are neither stored nor trusted.
  int rows;

  // The leading index of a, out and their scales.
  WS_INLINE int batch() const { return GROUPING == Grouping::masked ? group : 0; }
};

WS_INLINE int rank_in_cluster() { return block_index() % CLUSTER; }
