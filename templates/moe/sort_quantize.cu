// clang-format off
/* warpsmith
format = 1
kernel = "sort_quantize"
about = "for a first GEMM that gathers: sorts the slots, and quantises the tokens where they lie"

[parameters]
EXPERTS = { type = "int", min = 1, max = 1024, about = "experts that get rows" }
HIDDEN = { type = "int", min = 8, max = 1073741824, multiple_of = 8, about = "channels of a token" }
TOP_K = { type = "int", min = 1, max = 32, about = "slots of a token" }
#include "moe/scatter_parameters.toml"

[arguments]
x = "View<const DTYPE>"
x_scales = "View<const SCALE>"
rows = "View<int32>"
out = "View<OUT>"
out_scales = "View<fp32>"
tokens = "int32"
out_rows = "int32"
scale_is_given = "int32"
ids = "View<const int32>"
ids_are_wide = "int32"
sources = "View<int32>"
group_ids = "View<int32>"
#include "moe/sort_arguments.toml"
#include "moe/sort_block_arguments.toml"
*/
#include "moe/sort_quantize.cuh"

extern "C" __global__ void __launch_bounds__(sorting::THREADS, 4) sort_quantize({{arguments}}) {
  sort_and_quantize([] {}, {{names}});
}
// clang-format on
