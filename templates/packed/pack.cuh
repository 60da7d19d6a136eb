// Reorders a checkpoint's codes and scales into the atoms of `WeightFormat`.
#pragma once
#include "include/format.cuh"

// One atom's surroundings in a matrix. Rows and columns count from its corner, and all that lies
// outside the matrix is zero.
template <int BITS, class Scale>
struct PackingSource {
  const View<const uint8>& codes;
  const View<const Scale>& scales;
  // These two may be null.
  View<const uint8> zero_points;
  View<const fp32> channel_scales;
  int rows, columns;
  // Those that share a scale.
  int block_rows, block_columns;
  int matrix, top, left;

  WS_INLINE bool holds(int row, int column) const {
    return top + row < rows && left + column < columns;
  }

  // The even column's is in the low bits of a byte.
  WS_INLINE uint32 code(int row, int column) const {
    constexpr int PER_BYTE = 8 / BITS;
    if (!holds(row, column)) return 0;
    return codes(matrix, top + row, (left + column) / PER_BYTE) >> column % PER_BYTE * BITS &
           (1 << BITS) - 1;
  }

  WS_INLINE Scale scale(int row, int column) const {
    if (!holds(row, column)) return {};
    return scales(matrix, (top + row) / block_rows, (left + column) / block_columns);
  }

  // It reaches to the end of a last, partial block.
  WS_INLINE uint32 zero_point(int row, int column) const {
    if (!zero_points.data || top + row >= rows) return 8;
    return zero_points(matrix, top + row, ws::min(left + column, columns - 1) / block_columns) % 16;
  }

  WS_INLINE float channel_scale(int row) const {
    return channel_scales(matrix, ws::min(top + row, rows - 1));
  }
};

constexpr int THREADS = 256;

// A warp to an atom. It runs when weights are loaded, so it is plain rather than fast.
template <class Source>
WS_INLINE void pack_atoms(Source from, int matrices, const View<uint8>& to) {
  constexpr int WARPS = THREADS / WARP_SIZE;
  ws::pdl_launch_dependents();
  ws::pdl_wait();
  const int slices = ceil_div(from.columns, packed::ATOM_K);
  const int atoms = ceil_div(from.rows, packed::ATOM_ROWS);
  for (int64 i = block_index() * WARPS + thread_index() / WARP_SIZE;
       i < static_cast<int64>(matrices) * atoms * slices; i += block_count() * WARPS) {
    const int slice = i % slices, index = i / slices % atoms;
    from.matrix = i / slices / atoms;
    from.top = index * packed::ATOM_ROWS;
    from.left = slice * packed::ATOM_K;
    reinterpret_cast<WeightFormat::Atom*>(to.row(from.matrix, slice))[index].pack(from);
  }
}
