// clang-format off
/* warpsmith
format = 1
kernel = "nodes_sum"
about = "adds the nodes' sums, from node 0 up"

[parameters]
#include "collective/sum_parameters.toml"

[arguments]
inbox = "View<const uint8>"
nodes = "int32"
out = "View<uint8>"
bytes = "int32"
*/
#include "collective/span.cuh"
#include "collective/sum.cuh"

using Sum = SumOf<{{DTYPE}}, {{ACCUMULATOR}}, 4>;

extern "C" __global__ void __launch_bounds__(256) nodes_sum({{arguments}}) {
  // clang-format on
  ws::pdl_launch_dependents();
  ws::pdl_wait();
  const Span<4> result(out.data, bytes);
  for_each_index(result.vectors(), [&](int index) {
    constexpr int BATCH = 4;
    Sum sum;
#pragma unroll 1
    for (int first = 0; first < nodes; first += BATCH) {
      Sum::Partial partials[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        partials[i] =
            reinterpret_cast<const Sum::Partial*>(inbox.row(ws::min(first + i, nodes - 1)))[index];
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (first + i < nodes) sum.add_partial(partials[i]);
    }
    result.write(index, sum.result());
  });
}
