// clang-format off
/* warpsmith
format = 1
kernel = "pass_on"
about = "writes x into the next rank's inbox"

[parameters]
T = { type = "dtype" }

[arguments]
x = "Tensor<const T>"
inbox = "Peers<T>"
*/
#include "include/tile.cuh"

constexpr int BLOCK = 1024;

WS_KERNEL pass_on({{arguments}}) {
  // clang-format on
  const int64 first = int64{BLOCK} * block_index();
  tile::store(inbox.of((inbox.rank + 1) % inbox.ranks), first, tile::load<BLOCK>(x, first));
}
