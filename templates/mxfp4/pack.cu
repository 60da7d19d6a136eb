// clang-format off
/* warpsmith
format = 1
kernel = "mxfp4_pack"
about = "reorders a checkpoint's MXFP4 codes and scales for the GEMMs"

[arguments]
codes = "View<const uint8>"
scales = "View<const uint8>"
packed = "View<uint8>"
matrices = "int32"
rows = "int32"
columns = "int32"
*/
// clang-format on
#include "formats/mxfp4.cuh"

using namespace mxfp4;

constexpr int THREADS = 256;
constexpr int WARPS = THREADS / WARP_SIZE;
constexpr uint32 NOT_A_NUMBER = 255;

// One matrix, with zeros all around it.
struct Source {
  const View<const uint8>& codes;
  const View<const uint8>& scales;
  int matrix, rows, columns;

  WS_INLINE uint32 scale(int row, int column) const {
    return row < rows && column < columns ? scales(matrix, row, column / BLOCK) : 0;
  }

  WS_INLINE uint32 pair(int row, int column) const {
    if (row >= rows || column >= columns || scale(row, column) == NOT_A_NUMBER) return 0;
    return codes(matrix, row, column / 2);
  }
};

// A warp to an atom. It runs when weights are loaded, so it is plain rather than fast.
// clang-format off
extern "C" __global__ void __launch_bounds__(THREADS) mxfp4_pack({{arguments}}) {
  // clang-format on
  ws::pdl_launch_dependents();
  ws::pdl_wait();
  const int lane = lane_index();
  const int slices = ceil_div(columns, ATOM_K), atoms = ceil_div(rows, ATOM_ROWS);
  for (int64 i = block_index() * WARPS + thread_index() / WARP_SIZE;
       i < static_cast<int64>(matrices) * atoms * slices; i += block_count() * WARPS) {
    const int slice = i % slices, index = i / slices % atoms, matrix = i / slices / atoms;
    const int row = index * ATOM_ROWS, column = slice * ATOM_K;
    const Source source{codes, scales, matrix, rows, columns};
    Atom& atom = reinterpret_cast<Atom*>(packed.row(matrix, slice))[index];
#pragma unroll 1
    for (int word = 0; word < LANE_WORDS; ++word) {
      uint32 pairs[4];
#pragma unroll
      for (int pair = 0; pair < 4; ++pair)
        pairs[pair] = source.pair(row + row_of(lane, pair), column + column_of(lane, word, pair));
      atom.lanes[lane].at[word] = interlace(pairs);
    }
    if (lane < sizeof(atom.scales))
      reinterpret_cast<uint8*>(atom.scales)[lane] =
          source.scale(row + lane / 4 + lane % 2 * 8, column + lane / 2 % 2 * BLOCK);
  }
}
