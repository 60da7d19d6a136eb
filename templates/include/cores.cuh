// Packed atoms as tcgen05 reads them, so that the copy engine can bring their codes straight to the
// tensor cores.
#pragma once
#include "include/format.cuh"

namespace cores {

using namespace packed;

// The codes lie in core matrices of eight rows by CORE_K, first along K. A row of one is 16 bytes
// in shared memory: if it has only 8 here, the copy engine pads it.
template <int BITS_, int CORE_K, int BLOCK>
struct alignas(16) Atom {
  static constexpr int BITS = BITS_, CORES = ATOM_K / CORE_K, CORE_BYTES = CORE_K * BITS / 8;
  static constexpr int BLOCKS = ATOM_K / BLOCK;

  uint8 codes[2][CORES][8][CORE_BYTES];
  uint8 scales[ATOM_ROWS][BLOCKS];

  // By a whole warp, from `code(row, column)` and `scale(row, column)`.
  template <class Code, class Scale>
  WS_INLINE void fill(Code code, Scale scale) {
#pragma unroll 1
    for (int i = lane_index(); i < sizeof(codes); i += WARP_SIZE) {
      const int row = i / (CORES * 8 * CORE_BYTES) * 8 + i / CORE_BYTES % 8;
      const int column = i / (8 * CORE_BYTES) % CORES * CORE_K + i % CORE_BYTES * 8 / BITS;
      reinterpret_cast<uint8*>(codes)[i] =
          code(row, column) | (BITS == 4 ? code(row, column + 1) << 4 : 0);
    }
    for (int i = lane_index(); i < sizeof(scales); i += WARP_SIZE)
      scales[i / BLOCKS][i % BLOCKS] = scale(i / BLOCKS, i % BLOCKS * BLOCK);
  }
};

// A format that only the tensor cores read.
template <class AtomType>
using Weights = PackedWeights<AtomType, void, void, true>;

}  // namespace cores
