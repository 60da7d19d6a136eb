// Hooks tie a GEMM to the rest of a fused kernel. These do nothing, and are for a GEMM that is the
// whole kernel. Others derive from it and replace what they need.
#pragma once
#include "include/numeric.cuh"

struct NoHooks {
  // A part leaves the block as it found it, with its results written and all threads synchronised.
  static constexpr bool IS_PART = false;
  // Whether no other GEMM comes before it in this kernel, and whether none follows.
  static constexpr bool IS_FIRST = true, IS_LAST = true;
  // Whether each row of results goes to `address_of(row)` in place of `out`. Null drops the row.
  static constexpr bool SCATTERS = false;
  // Whether `finish` applies a user's epilogue, and whether that takes the activation's place.
  static constexpr bool HAS_EPILOGUE = false, JOINS_GATE = false;
  // Registers that the spare warps need beyond a producer's. The consumer warps give them up.
  static constexpr int SPARE_REGISTERS = 0;

  // The first so many blocks of the grid share out the tiles.
  WS_INLINE int blocks() const { return block_count(); }

  // For the warps that load: whether they must call await_rows before they read a group's rows.
  WS_INLINE bool may_lack_rows(int) const { return false; }
  WS_INLINE void await_rows(int) {}

  // For the warps that multiply. Once all of them have called `settle`, the block's earlier tiles
  // are written.
  template <class Tile, class Settle>
  WS_INLINE void begin_tile(const Tile&, Settle) {}
  // For the same warps of a part, when all the block's tiles are written.
  WS_INLINE void end_tiles() {}

  WS_INLINE void use_spare_warp(int) const {}
};
