// clang-format off
/* warpsmith
format = 1
kernel = "add"

[parameters]
T = { type = "dtype" }
BLOCK = { type = "int", min = 1 }

[arguments]
x = "Tensor<const T>"
y = "Tensor<const T>"
out = "Tensor<T>"
*/
#include "include/tile.cuh"

constexpr int BLOCK = {{BLOCK}};

WS_KERNEL add({{arguments}}) {
  // clang-format on
  const int64 first = int64{BLOCK} * block_index();
  tile::store(out, first, tile::load<BLOCK>(x, first) + tile::load<BLOCK>(y, first));
}
