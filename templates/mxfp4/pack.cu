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
#include "formats/mxfp4.cuh"
#include "packed/pack.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) mxfp4_pack({{arguments}}) {
  const PackingSource<4, uint8> from{codes, scales, {}, {}, rows, columns, 1, mxfp4::BLOCK};
  pack_atoms(from, matrices, packed);
}
// clang-format on
