// clang-format off
/* warpsmith
format = 1
kernel = "throughput_count"
about = "one block counts a rank's tokens for each rank and its slots for each expert, and numbers them"

[parameters]
#include "ep/throughput/parameters.toml"

[arguments]
ids = "View<const int32>"
ids_are_wide = "int32"
tokens = "int32"
top_k = "int32"
ranks = "int32"
local_experts = "int32"
places = "View<int32>"
counts = "View<int32>"
*/
#include "ep/throughput/layout.cuh"
// clang-format on

// Each warp counts consecutive tokens in bins of its own: one for each rank, then for each expert.
constexpr int ALL_BINS = 10240;

// The lanes that have the same `value`, which is under `end`.
WS_INLINE LaneMask lanes_with(int value, int end) {
  LaneMask same = ~LaneMask{0};
#pragma unroll 1
  for (int bit = 1; bit < end; bit *= 2) {
    const LaneMask set = ws::ballot(value & bit);
    same &= value & bit ? set : ~set;
  }
  return same;
}

WS_INLINE LaneMask lanes_below(int lane) { return (LaneMask{1} << lane) - 1; }

// Each lane has a slot, and a token's slots are neighbours. It gives the two positions.
WS_INLINE Vector<int, 2> take_positions(int* bins, int expert, int slot, int ranks,
                                        int local_experts) {
  const int lane = lane_index(), owner = ws::max(expert, 0) / local_experts;
  const LaneMask of_owner = lanes_with(owner, ranks) & ws::ballot(expert >= 0);
  const LaneMask of_expert = lanes_with(expert - owner * local_experts, local_experts) & of_owner;
  const LaneMask earlier_tokens = lanes_below(lane - slot);
  const bool is_first = expert >= 0 && (of_owner & lanes_below(lane) & ~earlier_tokens) == 0;
  const LaneMask firsts = ws::ballot(is_first) & of_owner;
  int &rows = bins[owner], &slots = bins[ranks + ws::max(expert, 0)];
  const Vector<int, 2> before = {rows, slots};
  sync_warp();
  if (expert >= 0 && (of_owner & lanes_below(lane)) == 0) rows += ws::popcount(firsts);
  if (expert >= 0 && (of_expert & lanes_below(lane)) == 0) slots += ws::popcount(of_expert);
  sync_warp();
  return {before.at[0] + ws::popcount(firsts & earlier_tokens),
          before.at[1] + ws::popcount(of_expert & lanes_below(lane))};
}

// `counts` gets the number of tokens, and then the bins.
// clang-format off
extern "C" __global__ void __launch_bounds__(1024, 1) throughput_count({{arguments}}) {
  // clang-format on
  constexpr int AHEAD = 4;
  __shared__ int all_bins[ALL_BINS];
  const int experts = ranks * local_experts, bin_count = ranks + experts;
  const int step = WARP_SIZE / top_k, warp = ws::shuffle(thread_index() / WARP_SIZE, 0);
  const int warps = ws::clamp(ceil_div(tokens, step), 1,
                              ws::min(thread_count() / WARP_SIZE, ALL_BINS / bin_count));
  for (int i = thread_index(); i < warps * bin_count; i += thread_count()) all_bins[i] = 0;
  ws::pdl_launch_dependents();
  ws::pdl_wait();
  sync_block();

  const int share = ceil_div(tokens, warps * step) * step, slot = lane_index() % top_k;
  const int start = warp * share, end = warp < warps ? ws::min(start + share, tokens) : 0;
  // Lanes that make no whole token stay past the end.
  const int own = lane_index() < step * top_k ? lane_index() / top_k : tokens;
  int* const bins = all_bins + warp * bin_count;
  const auto place = [&](int token, Place list) -> int& {
    return places(token, list * top_k + slot);
  };
#pragma unroll 1
  for (int first = start; first < end; first += AHEAD * step) {
    int named[AHEAD];
#pragma unroll
    for (int i = 0; i < AHEAD; ++i)
      named[i] = read_index(&ids(ws::min(first + i * step + own, end - 1), slot), ids_are_wide);
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) {
      if (first + i * step >= end) break;
      const int token = first + i * step + own;
      const int expert = token < end && named[i] >= 0 && named[i] < experts ? named[i] : -1;
      const Vector<int, 2> positions = take_positions(bins, expert, slot, ranks, local_experts);
      if (token >= end) continue;
      place(token, EXPERT) = expert;
      place(token, RANK_POSITION) = positions.at[0];
      place(token, EXPERT_POSITION) = positions.at[1];
    }
  }
  sync_block();

  for (int bin = thread_index(); bin < bin_count; bin += thread_count()) {
    int sum = 0;
    for (int other = 0; other < warps; ++other) {
      const int count = all_bins[other * bin_count + bin];
      all_bins[other * bin_count + bin] = sum;
      sum += count;
    }
    counts(1 + bin) = sum;
  }
  if (thread_index() == 0) counts(0) = tokens;
  sync_block();

#pragma unroll 1
  for (int first = start + own; warp > 0 && first < end; first += AHEAD * step) {
    int read[AHEAD][3];
#pragma unroll
    for (int i = 0; i < AHEAD * 3; ++i)
      read[i / 3][i % 3] = place(first + i / 3 * step < end ? first + i / 3 * step : first,
                                 static_cast<Place>(i % 3));
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) {
      const int token = first + i * step, expert = read[i][EXPERT];
      if (token >= end || expert < 0) continue;
      place(token, RANK_POSITION) = read[i][RANK_POSITION] + bins[expert / local_experts];
      place(token, EXPERT_POSITION) = read[i][EXPERT_POSITION] + bins[ranks + expert];
    }
  }
}
