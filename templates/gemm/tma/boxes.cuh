// Where the boxes of a tile's operands lie, and how a pair shares one.
#pragma once
#include "gemm/tile.cuh"
#include "include/tma.cuh"

// A k-block's columns in a map of rows.
constexpr int MAP_K = ROW_BYTES / sizeof(In);

// The map of interleaved weights has a batch for each run of rows, and a box is several batches.
WS_INLINE Coordinates weights_at(int group, int first_column, int k_block) {
  if constexpr (INTERLEAVED)
    return {k_block * MAP_K, 0, group * (N / INTERLEAVE) + first_column / INTERLEAVE};
  return {k_block * MAP_K, first_column, group};
}

// The same for a slice of packed weights. One past the last would be another matrix's, and atoms
// past the last come as zeros.
WS_INLINE Coordinates atoms_at(int group, int first_column, int k_block, int piece) {
  const int slice = k_block * STAGE_SLICES + piece;
  const int atom = piece == 0 || slice < PACKED_SLICES ? first_column / packed::ATOM_ROWS : N;
  return {0, atom, group * PACKED_SLICES + slice};
}

// Of a shared operand, each block of the pair loads half for both.
template <bool SHARED, class... Policy>
WS_INLINE void load_rows(uint8 (*rows)[ROW_BYTES], int count, const TensorMap& map, Coordinates at,
                         Barrier& full, Policy... policy) {
  if constexpr (SHARED) {
    const int first = rank_in_cluster() * (count / 2);
    at.row += first;
    multicast_box(rows[first], map, at, full, 0b11, policy...);
  } else {
    load_box(rows, map, at, full, policy...);
  }
}
