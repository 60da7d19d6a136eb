// clang-format off
/* warpsmith
format = 1
kernel = "throughput_sum"
about = "between nodes, a combine's last step: adds each token's sums, from node 0 up"

[parameters]
#include "ep/throughput/parameters.toml"
DTYPE = { type = "dtype", one_of = ["bf16", "fp16"], default = "bf16", about = "type of the rows" }

[arguments]
#include "ep/throughput/sums_arguments.toml"
nodes = "int32"
tokens = "int32"
top_k = "int32"
vectors = "int32"
inbox = "View<const uint8>"
*/
#include "ep/throughput/sums.cuh"

extern "C" __global__ void __launch_bounds__(1024, 1) throughput_sum({{arguments}}) {
  // clang-format on
  ws::pdl_launch_dependents();
  ws::pdl_wait();
  const Sums sums = {out, out_weights, first_bias, second_bias, vectors, top_k};
  const int own = ceil_div(tokens - block_index(), block_count());
  for_each_part(own, sums.parts(), [&](int index, int part) {
    const int token = index * block_count() + block_index();
    sums.write<4>(0, token, part, {inbox.row(0, token), inbox.stride[0], nodes, ~0u});
  });
}
