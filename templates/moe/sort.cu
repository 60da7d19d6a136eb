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
#include "moe/sort_block_arguments.toml"
*/
#include "moe/sort.cuh"

using Id = {{DTYPE}};

extern "C" __global__ void __launch_bounds__(sorting::THREADS) sort({{arguments}}) {
  // clang-format on
  using namespace sorting;
  __shared__ Shared shared;
  ws::pdl_launch_dependents();
  shared.clear();
  ws::pdl_wait();
  clear_tile_counters(tile_counters);

  const LocalExperts<EXPERTS> local{expert_map, known_ids, first_expert, all_experts};
  const auto expert_of = [&](uint32 slot) { return local.of<Id>(ids(slot / TOP_K, slot % TOP_K)); };
  run(Sorter<decltype(expert_of)>{shared, expert_of, slots, log2_warp_slots}, histograms,
      only_counts, {ends, nullptr, EXPERTS}, rows, nullptr, invalid_ids.data);
}
