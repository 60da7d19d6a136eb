// clang-format off
/* warpsmith
format = 1
kernel = "tiles"
about = "each block takes N columns of one row, from an offset that may lie outside it"
threads = "THREADS"

[parameters]
T = { type = "dtype" }
OUT = { type = "dtype" }
N = { type = "int" }
THREADS = { type = "int", default = 128 }

[arguments]
x = "Tensor<const T>"
out = "Tensor<OUT>"
facts = "View<fp32>"
offset = "int64"
other = "int32"
*/
#include "include/tile.cuh"

constexpr int N = {{N}};

WS_KERNEL tiles({{arguments}}) {
  // clang-format on
  const int batch = block_index(2), row = block_index(1);
  const int64 first = offset + N * block_index(0);
  const auto values = tile::load<N>(x.batch(batch).row(row), first, other);
  tile::store(out.batch(batch), row, first,
              2 * values - tile::columns(values) * tile::filled<N>(1));

  const float found[] = {
      static_cast<float>(tile::sum(values)), static_cast<float>(tile::max(values)),
      static_cast<float>(tile::min(values)), square_root(row + 2.0f) + logarithm(batch + 2.0f)};
  const int block = (batch * block_count(1) + row) * block_count(0) + block_index(0);
  if (thread_index() == tile::THREADS - 1)
    for (int i = 0; i < 4; ++i) facts(block, i) = found[i];
}
