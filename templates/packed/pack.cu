// clang-format off
/* warpsmith
format = 1
kernel = "pack_codes"
about = "reorders a checkpoint's codes and scales for the GEMMs"

[parameters]
#include "formats/parameters.toml"
BITS = { type = "int", min = 4, max = 8, multiple_of = 4, default = 4, about = "bits of a code" }
DTYPE = { type = "dtype", one_of = ["bf16", "fp16", "e4m3fn"], default = "bf16", about = "type of the activations" }
SCALE = { type = "dtype", one_of = ["uint8", "bf16", "fp16", "fp32"], default = "uint8", about = "type of the scales; uint8 stands for e8m0 and e4m3" }

[arguments]
codes = "View<const uint8>"
scales = "View<const SCALE>"
zero_points = "View<const uint8>"
channel_scales = "View<const fp32>"
packed = "View<uint8>"
block_rows = "int32"
block_columns = "int32"
matrices = "int32"
rows = "int32"
columns = "int32"
*/
#include "formats/{{B_SCALES}}.cuh"
#include "packed/pack.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1) pack_codes({{arguments}}) {
  const PackingSource<{{BITS}}, {{SCALE}}> from{
      codes, scales, zero_points, channel_scales, rows, columns, block_rows, block_columns};
  pack_atoms(from, matrices, packed);
}
// clang-format on
