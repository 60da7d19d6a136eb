// clang-format off
/* warpsmith
format = 1
kernel = "route_sort"
about = "route and sort_quantize as one launch, for so few tokens that one block sorts them"
*/
// The parts bring their own parameters and arguments, and share the headers that come before them.
#include "include/stored.cuh"

namespace route {
#include "route/moe/route.cuh"
}
namespace sort {
#include "sort/moe/sort_quantize.cuh"
}

constexpr int WARPS = sort::sorting::WARPS;
constexpr int MAX_TOKENS = 2 * WARPS;

extern "C" __global__ void __launch_bounds__(WARPS * WARP_SIZE) route_sort({{arguments}}) {
  __shared__ route::RouteScratch scratch[WARPS];
  __shared__ int32 chosen[MAX_TOKENS * route::TOP_K];
  {
    // These shadow the arguments of the same names: the ids never leave the block.
    const View<int32> route_ids = {chosen, {0, route::TOP_K, 1} };
    const View<const int32> sort_ids = {chosen, {0, route::TOP_K, 1} };
    const View<int32> sort_histograms = {};
    constexpr int sort_ids_are_wide = false, sort_only_counts = false;
    const auto make_ids = [&] {
      const int warp = thread_index() / WARP_SIZE;
      for (int token = warp; token < route_tokens; token += WARPS)
        route::route_token(token, scratch[warp], {{route.names}});
      sync_block();
    };
    sort::sort_and_quantize(make_ids, {{sort.names}});
  }
}
// clang-format on
