// clang-format off
/* warpsmith
format = 1
kernel = "permute"
about = "sort and scatter as one launch, for up to 512 slots"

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
wide_ids = "View<const int64>"
#include "moe/sort_arguments.toml"
*/
#include "moe/tile_counters.cuh"
#include "moe/local_expert.cuh"
#include "moe/scatter.cuh"

constexpr int EXPERTS = {{EXPERTS}};
// clang-format on

// Every block reads all the ids, so no block waits for another. The first counts each expert's
// rows, and the others move a chunk of a token each.
constexpr int MAX_SLOTS = 512;
constexpr int WARPS = THREADS / WARP_SIZE;

// A slot's row is the number of slots with a lesser key.
constexpr uint32 UNUSED = ~0u;
WS_INLINE uint32 key_of(int expert, int slot) { return expert * MAX_SLOTS + slot; }

WS_INLINE int row_of(uint32 key, const uint32* keys, int slots) {
  int lesser_keys = 0;
  for (int first = 0; first < slots; first += WARP_SIZE) {
    const int slot = first + lane_index();
    lesser_keys += ws::popcount(ws::ballot(slot < slots && keys[slot] < key));
  }
  return key == UNUSED ? -1 : lesser_keys;
}

// clang-format off
extern "C" __global__ void __launch_bounds__(THREADS) permute({{arguments}}) {
  // clang-format on
  __shared__ uint32 keys[MAX_SLOTS];
  __shared__ int counts[EXPERTS + 1], targets[TOP_K];
  const int thread = thread_index(), warp = thread / WARP_SIZE;
  const int slots = tokens * TOP_K, item = block_index() - 1;
  ws::pdl_launch_dependents();
  if (item < 0)
    for (int expert = thread; expert < EXPERTS; expert += THREADS) counts[expert] = 0;
  ws::pdl_wait();

  constexpr int BATCH = MAX_SLOTS / THREADS;
  const LocalExperts<EXPERTS> local{expert_map, known_ids, first_expert, all_experts};
  int64 experts[BATCH];
#pragma unroll
  for (int i = 0; i < BATCH; ++i) {
    const int slot = thread + i * THREADS, token = slot / TOP_K, index = slot % TOP_K;
    experts[i] = slot >= slots ? -1 : ids.data ? ids(token, index) : wide_ids(token, index);
  }

  if (item < 0) {
    clear_tile_counters(tile_counters);
    sync_block();
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const int expert = local.of(experts[i]);
      if (local.is_expert(expert))
        ws::atomic_increment_shared(&counts[expert]);
      else if (expert != -1 && invalid_ids.data)
        ws::atomic_increment(invalid_ids.data);
    }
    sync_block();
    if (warp == 0) counts_to_starts<EXPERTS>(counts);
    sync_block();
    for (int expert = thread; expert < EXPERTS; expert += THREADS)
      ends(expert) = counts[expert + 1];
    return;
  }

  const TokenVector vector(item, x, x_scales, scale_is_given ? out_scales.data : nullptr);
#pragma unroll
  for (int i = 0; i < BATCH; ++i) {
    const int expert = local.of(experts[i]);
    const int slot = thread + i * THREADS;
    keys[slot] = local.is_expert(expert) ? key_of(expert, slot) : UNUSED;
  }
  sync_block();
  for (int index = warp; index < TOP_K; index += WARPS) {
    const int row = row_of(keys[vector.token * TOP_K + index], keys, slots);
    if (lane_index() == 0) targets[index] = row;
  }
  sync_block();
  if (item % CHUNKS == 0 && thread < TOP_K) rows(vector.token, thread) = targets[thread];
#pragma unroll
  for (int i = 0; i < TOP_K; ++i)
    vector.write(targets[i], out, out_rows, out_scales, scale_is_given);
}
