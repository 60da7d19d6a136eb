// clang-format off
/* warpsmith
format = 1
kernel = "softmax"
threads = "THREADS"

[parameters]
T = { type = "dtype", one_of = ["bf16", "fp16", "fp32"] }
BLOCK = { type = "int", min = 1, max = 65536, about = "at least the length of a row" }
THREADS = { type = "int", default = 256 }

[arguments]
x = "Tensor<const T>"
out = "Tensor<T>"
*/
#include "include/tile.cuh"

constexpr int BLOCK = {{BLOCK}};

WS_KERNEL softmax({{arguments}}) {
  // clang-format on
  const auto row = tile::load<BLOCK>(x.row(block_index()), 0, -tile::infinity());
  const auto powers = tile::map(exponential, row - tile::max(row));
  tile::store(out.row(block_index()), 0, powers * reciprocal(tile::sum(powers)));
}
