// clang-format off
/* warpsmith
format = 1
kernel = "sort"
about = "gives each (token, slot) a row, in a stable order by expert"

[parameters]
EXPERTS = { type = "int", min = 1, max = 1024, about = "experts that get rows" }
TOP_K = { type = "int", min = 1, max = 32, about = "slots of a token" }
DTYPE = { type = "dtype", one_of = ["int32", "int64"], default = "int32", about = "type of the ids" }

[arguments]
ids = "View<const DTYPE>"
rows = "View<int32>"
#include "moe/sort_arguments.toml"
slots = "int32"
log2_warp_slots = "int32"
*/
#include "moe/tile_counters.cuh"
#include "moe/local_expert.cuh"

using Id = {{DTYPE}};
constexpr int EXPERTS = {{EXPERTS}};
constexpr int TOP_K = {{TOP_K}};
// clang-format on

// Each warp places a range of slots. Every block counts all the slots for itself: that costs less
// than a second launch, and needs no workspace and no wait between blocks.
constexpr int WARPS = 8;
constexpr int THREADS = WARPS * WARP_SIZE;
// Slots before this block's, those of each of its warps, and those after.
constexpr int RANGES = WARPS + 2;
// Ids that a thread has in flight.
constexpr int BATCH = 8;

WS_INLINE bool is_expert(int id) { return LocalExperts<EXPERTS>::is_expert(id); }

// The lanes that hold the same value, which is at most EXPERTS.
WS_INLINE LaneMask lanes_alike(int value) {
  LaneMask alike = ~LaneMask(0);
#pragma unroll
  for (int bit = 1; bit <= EXPERTS; bit *= 2) {
    const LaneMask set = ws::ballot(value & bit);
    alike &= value & bit ? set : ~set;
  }
  return alike;
}

// clang-format off
extern "C" __global__ void __launch_bounds__(THREADS) sort({{arguments}}) {
  // clang-format on
  __shared__ int counts[RANGES][EXPERTS];
  __shared__ int starts[EXPERTS + 1];
  const int thread = thread_index(), warp = thread / WARP_SIZE;
  const int first_range = block_index() * WARPS;
  const LocalExperts<EXPERTS> local{expert_map, known_ids, first_expert, all_experts};
  const auto id_of = [&](uint32 slot) {
    return local.of<Id>(slot < slots ? ids(slot / TOP_K, slot % TOP_K) : -1);
  };

  ws::pdl_launch_dependents();
  for (int i = thread; i < RANGES * EXPERTS; i += THREADS) counts[i / EXPERTS][i % EXPERTS] = 0;
  sync_block();
  ws::pdl_wait();
  clear_tile_counters(tile_counters);

  for (int first = thread; first < slots; first += THREADS * BATCH) {
    int batch[BATCH];
#pragma unroll
    for (int i = 0; i < BATCH; ++i) batch[i] = id_of(first + i * THREADS);
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const int range = ((first + i * THREADS) >> log2_warp_slots) - first_range + 1;
      if (is_expert(batch[i]))
        ws::atomic_increment_shared(&counts[clamp(range, 0, RANGES - 1)][batch[i]]);
    }
  }
  sync_block();

  // Each count becomes the number of that expert's slots in earlier ranges.
  for (int expert = thread; expert < EXPERTS; expert += THREADS) {
    int total = 0;
#pragma unroll
    for (int range = 0; range < RANGES; ++range) {
      const int count = counts[range][expert];
      counts[range][expert] = total;
      total += count;
    }
    starts[expert] = total;
  }
  sync_block();
  if (warp == 0) counts_to_starts<EXPERTS>(starts);
  sync_block();
  if (block_index() == 0)
    for (int expert = thread; expert < EXPERTS; expert += THREADS)
      ends(expert) = starts[expert + 1];

  int* const placed = counts[warp + 1];
  const uint32 begin = static_cast<uint32>(first_range + warp) << log2_warp_slots;
  const uint32 end = begin + (1u << log2_warp_slots);
  for (uint32 first = begin; first < end && first < slots; first += WARP_SIZE) {
    const uint32 slot = first + lane_index();
    const int id = id_of(slot);
    const bool is_valid = is_expert(id);
    const LaneMask alike = lanes_alike(is_valid ? id : EXPERTS);
    const int ahead = ws::popcount(alike & ((LaneMask(1) << lane_index()) - 1));
    if (slot < slots)
      rows(slot / TOP_K, slot % TOP_K) = is_valid ? starts[id] + placed[id] + ahead : -1;
    if (!is_valid && id != -1 && invalid_ids.data) ws::atomic_increment(invalid_ids.data);
    sync_warp();
    if (is_valid && ahead == 0) placed[id] += ws::popcount(alike);
    sync_warp();
  }
}
