// clang-format off
/* warpsmith
format = 1
kernel = "ep_sum"
about = "between nodes, a combine's last step: adds each token's sums, from node 0 up"

[parameters]
#include "ep/nodes/parameters.toml"

[arguments]
tokens = "int32"
entries = "View<const int32>"
inbox = "View<const uint8>"
node_capacity = "int32"
shared = "View<const DTYPE>"
out = "View<uint8>"
out_scale = "View<const fp32>"
*/
#include "ep/nodes/buffer.cuh"
#include "ep/rows.cuh"

extern "C" __global__ void __launch_bounds__(256) ep_sum({{arguments}}) {
  // clang-format on
  constexpr int CHUNKS = ceil_div(VECTORS, WARP_SIZE), BATCH = ws::min(NODES, 8);
  ws::pdl_launch_dependents();
  ws::pdl_wait();
#pragma unroll 1
  for (uint32 item = warp_number(); item < tokens * CHUNKS; item += warp_count()) {
    const int token = item / CHUNKS, column = (item % CHUNKS * WARP_SIZE + lane_index()) * WIDTH;
    if (column >= HIDDEN) continue;
    float sums[WIDTH] = {};
#pragma unroll 1
    for (int first = 0; first < NODES; first += BATCH) {
      uint32 taken[BATCH];
      Vector<Element, WIDTH> vectors[BATCH] = {};
#pragma unroll
      for (int i = 0; i < BATCH; ++i) taken[i] = first + i < NODES ? entries(first + i, token) : -1;
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (taken[i] < node_capacity)
          vectors[i] = load<WIDTH>(reinterpret_cast<const Element*>(inbox.row(first + i)) +
                                   int64{taken[i]} * HIDDEN + column);
#pragma unroll
      for (int i = 0; i < BATCH; ++i) add(sums, vectors[i], 1.0f);
    }
    if (shared.data) add(sums, load<WIDTH>(shared.row(token) + column), 1.0f);
    write_sums(sums, token, column, out, out_scale);
  }
}
