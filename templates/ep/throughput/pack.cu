// clang-format off
/* warpsmith
format = 1
kernel = "throughput_pack"
about = "between nodes, a dispatch's first step: puts each token's message, places and weights in the outbox"

[parameters]
#include "ep/throughput/parameters.toml"

[arguments]
#include "ep/throughput/tokens_arguments.toml"
tokens = "int32"
top_k = "int32"
vectors = "int32"
outbox = "View<uint8>"
*/
#include "ep/throughput/tokens.cuh"

extern "C" __global__ void __launch_bounds__(1024, 1) throughput_pack({{arguments}}) {
  // clang-format on
  ws::pdl_launch_dependents();
  ws::pdl_wait();
  const int own = ceil_div(tokens - block_index(), block_count());
  for_each_part(own, ceil_div(vectors, CHUNK), [&](int index, int chunk) {
    const int token = index * block_count() + block_index();
    write_message(outbox.row(token), x, x_scales, 0, token, chunk, vectors, scale_words);
    int* const after = reinterpret_cast<int*>(outbox.row(token)) + 4 * vectors + scale_words;
    for (int word = lane_index(); chunk == 0 && word < (weights.data ? 4 : 3) * top_k;
         word += WARP_SIZE)
      after[word] = word < 3 * top_k ? places(token, word) : weights(token, word - 3 * top_k);
  });
}
