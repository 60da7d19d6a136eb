// A unit of work, and what follows from the GEMM's parameters on any architecture.
#pragma once
#include "include/numeric.cuh"

// Matrices of weights that one output needs: a gated product has a gate and an up matrix.
constexpr int MATRICES = GATED ? 2 : 1;

// Blocks that work together.
constexpr int CLUSTER = PAIR == Pair::none ? SPLIT_K : 2;

static_assert(PAIR == Pair::none || SPLIT_K == 1, "a cluster is a pair or a split, not both");
static_assert(is_fp8<In> == (A_SCALES != Scales::none), "FP8 needs A_SCALES; others take none");
static_assert(is_fp8<In> == (B_SCALES != Scales::none), "FP8 needs B_SCALES; others take none");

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
