// clang-format off
/* warpsmith
format = 1
kernel = "engram_fetch_impl"
about = "gathers rows of a table that is sharded over the ranks; profilers know it by DeepEP's name"

[parameters]
ROW_BYTES = { type = "int", min = 4, max = 1048576, multiple_of = 4, about = "size of a row" }

[arguments]
#include "engram/arguments.toml"
*/
#include "engram/gather.cuh"

extern "C" __global__ void __launch_bounds__(THREADS) engram_fetch_impl({{arguments}}) {
  // clang-format on
  ws::pdl_launch_dependents();
  ws::pdl_wait();
  // Without indices it copies the first rows.
  const auto index_of = [&](int entry) -> uint32 {
    return indices.data ? read_index(&indices(entry), indices_are_wide) : entry;
  };

  gather(
      count, all_rows, index_of, [&](uint32 row, uint32) { return row_in(table, shard_rows, row); },
      Deliver{reinterpret_cast<Vec*>(out.data), invalid});
  gather_scales(0, count, all_rows, index_of, {scales, out_scales, scale_words, per_token});
}
