// clang-format off
/* warpsmith
format = 1
kernel = "mxfp4_unpack"
about = "puts packed MXFP4 weights back in a checkpoint's order"

[arguments]
codes = "View<uint8>"
scales = "View<uint8>"
packed = "View<const uint8>"
matrices = "int32"
rows = "int32"
columns = "int32"
*/
// clang-format on
#include "formats/mxfp4.cuh"

using namespace mxfp4;

constexpr int THREADS = 256;
constexpr int WARPS = THREADS / WARP_SIZE;

// The inverse of `spread`.
WS_INLINE uint32 code_of(uint32 bits) { return (bits >> 12 & 8) | (bits >> 6 & 7); }

// A warp to an atom, as in pack.cu.
// clang-format off
extern "C" __global__ void __launch_bounds__(THREADS) mxfp4_unpack({{arguments}}) {
  // clang-format on
  ws::pdl_launch_dependents();
  ws::pdl_wait();
  const int lane = lane_index();
  const int slices = ceil_div(columns, ATOM_K), atoms = ceil_div(rows, ATOM_ROWS);
  for (int64 i = block_index() * WARPS + thread_index() / WARP_SIZE;
       i < static_cast<int64>(matrices) * atoms * slices; i += block_count() * WARPS) {
    const int slice = i % slices, index = i / slices % atoms, matrix = i / slices / atoms;
    const int top = index * ATOM_ROWS, left = slice * ATOM_K;
    const Atom& atom = reinterpret_cast<const Atom*>(packed.row(matrix, slice))[index];
    const auto words = atom.words_of(lane);
#pragma unroll
    for (int word = 0; word < LANE_WORDS; ++word) {
#pragma unroll
      for (int pair = 0; pair < 4; ++pair) {
        const int row = top + row_of(lane, pair), column = left + column_of(lane, word, pair);
        const uint32 bits = spread_pair(words.at[word], pair);
        if (row < rows && column < columns)
          codes(matrix, row, column / 2) = code_of(bits) | code_of(bits >> 16) << 4;
      }
    }
    const int row = lane / 2, block = lane % 2;
    if (row < ATOM_ROWS && top + row < rows && left + block * BLOCK < columns)
      scales(matrix, top + row, left / BLOCK + block) = atom.scale(row, block);
  }
}
