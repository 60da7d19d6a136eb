// Chooses a token's experts and their weights.
#pragma once
#include "include/stored.cuh"

enum class Scoring { softmax, top_k_softmax, sigmoid, sqrt_softplus };

// clang-format off
constexpr int EXPERTS = {{EXPERTS}};
constexpr int TOP_K = {{TOP_K}};
constexpr Scoring SCORING = Scoring::{{SCORING}};
constexpr bool BIASED = {{BIASED}};
constexpr int GROUPS = {{GROUPS}};
constexpr int TOP_GROUPS = {{TOP_GROUPS}};
// clang-format on

// A warp routes one token. Lane l holds the experts l, l + WARP_SIZE, and so on.
constexpr int PER_LANE = ceil_div(EXPERTS, WARP_SIZE);
constexpr int GROUP_SIZE = EXPERTS / GROUPS;

static_assert(EXPERTS % GROUPS == 0 && TOP_GROUPS <= GROUPS, "groups must divide the experts");
static_assert(TOP_K <= TOP_GROUPS * GROUP_SIZE, "the kept groups hold fewer than TOP_K experts");
static_assert(!BIASED || SCORING != Scoring::top_k_softmax, "this scoring chooses by logit alone");

WS_INLINE float minus_infinity() { return bit_cast<float>(0xff800000u); }

// Keys order as their floats do, with NaN below minus infinity and CLOSED below NaN. An open
// expert therefore always beats a closed one, and a token's ids are distinct whatever its logits.
constexpr uint32 CLOSED = 0;

WS_INLINE uint32 key_of(float merit) {
  if (merit != merit) return CLOSED + 1;
  const uint32 bits = merit == 0.0f ? 0 : bit_cast<uint32>(merit);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

// log(1 + e^x)
WS_INLINE float softplus(float x) {
  // Where the sum is near 1, its logarithm would lose the bits that the series keeps.
  const float e = exponential(-magnitude(x));
  const float series = e * ws::fma(e, ws::fma(e, ws::fma(e, -0.25f, 1.0f / 3), -0.5f), 1.0f);
  return max_of(x, 0.0f) + (e < 0.0625f ? series : logarithm(1.0f + e));
}

// Turns one token's logits into scores.
struct Scorer {
  float largest = 0.0f;
  float total = 1.0f;

  WS_INLINE explicit Scorer(const float (&logits)[PER_LANE]) {
    if constexpr (SCORING == Scoring::sigmoid || SCORING == Scoring::sqrt_softplus) return;
    largest = minus_infinity();
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) largest = max_of(largest, logits[i]);
    largest = max_across_lanes(largest);
    if constexpr (SCORING == Scoring::softmax) {
      total = 0.0f;
#pragma unroll
      for (int i = 0; i < PER_LANE; ++i) total += exponential(logits[i] - largest);
      total = sum_across_lanes(total);
    }
  }

  WS_INLINE float operator()(float logit) const {
    if constexpr (SCORING == Scoring::sigmoid) return sigmoid(logit);
    // Far below zero the softplus is the exponential, which underflows long before its root does.
    if constexpr (SCORING == Scoring::sqrt_softplus)
      return logit < -20.0f ? exponential(0.5f * logit) : square_root(softplus(logit));
    return exponential(logit - largest) * reciprocal(total);
  }
};

// A bit for each of the best groups. With a bias a group's merit is the sum of its best two
// experts', as in DeepSeek-V3; without, its best one's.
WS_INLINE LaneMask best_groups(const float* merits) {
  const int group = lane_index();
  float best = minus_infinity(), second = minus_infinity();
  if (group < GROUPS) {
#pragma unroll 8
    for (int i = 0; i < GROUP_SIZE; ++i) {
      // Each lane starts elsewhere in its group, to stay out of the others' memory banks.
      const float merit = merits[group * GROUP_SIZE + (i + group) % GROUP_SIZE];
      second = max_of(second, merit > best ? best : merit);
      best = max_of(best, merit);
    }
  }
  const uint32 key = key_of(BIASED && GROUP_SIZE > 1 ? best + second : best);
  int better = 0;
#pragma unroll
  for (int other = 0; other < GROUPS; ++other) {
    const uint32 theirs = ws::shuffle(key, other);
    better += theirs > key || (theirs == key && other < group);
  }
  return ws::ballot(group < GROUPS && better < TOP_GROUPS);
}

// Lane j gets the j-th best expert. A tie goes to the lower id.
WS_INLINE int choose(uint32 (&keys)[PER_LANE]) {
  int mine = 0;
#pragma unroll 1
  for (int place = 0; place < TOP_K; ++place) {
    uint32 best = keys[0];
    int candidate = lane_index();
#pragma unroll
    for (int i = 1; i < PER_LANE; ++i) {
      if (keys[i] > best) {
        best = keys[i];
        candidate = i * WARP_SIZE + lane_index();
      }
    }
    const bool leads = best == warp_max(best);
    const int winner = EXPERTS - warp_max(leads ? EXPERTS - candidate : 0);
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i)
      if (winner == i * WARP_SIZE + lane_index()) keys[i] = CLOSED;
    if (lane_index() == place) mine = winner;
  }
  return mine;
}

// A warp's shared memory.
using RouteScratch = float[PER_LANE * WARP_SIZE];

// Called by a whole warp.
// clang-format off
WS_INLINE void route_token(int token, RouteScratch& scratch, {{references}}) {
  // clang-format on
  const int lane = lane_index();
  // Scores rise with logits, so without a bias the logits decide: they cannot round into a tie.
  float merits[PER_LANE], biases[PER_LANE];
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) {
    const int expert = i * WARP_SIZE + lane;
    merits[i] = expert < EXPERTS ? widen(logits(token, expert)) : minus_infinity();
    biases[i] = BIASED && expert < EXPERTS ? read_bias(&bias(expert), bias_type) : 0.0f;
  }
  const Scorer score(merits);
  if constexpr (BIASED) {
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) merits[i] = score(merits[i]) + biases[i];
  }

  LaneMask open_groups = ~LaneMask(0);
  if constexpr (TOP_GROUPS < GROUPS) {
#pragma unroll
    for (int i = 0; i < PER_LANE; ++i) scratch[i * WARP_SIZE + lane] = merits[i];
    sync_warp();
    open_groups = best_groups(scratch);
    sync_warp();
  }
  uint32 keys[PER_LANE];
#pragma unroll
  for (int i = 0; i < PER_LANE; ++i) {
    const int expert = i * WARP_SIZE + lane;
    const bool is_open = expert < EXPERTS && (open_groups >> (expert / GROUP_SIZE) & 1);
    keys[i] = is_open ? key_of(merits[i]) : CLOSED;
  }

  int expert = 0;
  if (!table.data) {
    expert = choose(keys);
  } else if (lane < TOP_K) {
    const int row = read_index(&token_ids(token), token_ids_are_wide);
    expert = ws::clamp(table(ws::clamp(row, 0, table_rows - 1), lane), 0, EXPERTS - 1);
  }
  float weight = lane < TOP_K ? score(widen(logits(token, expert))) : 0.0f;
  // The small term keeps a row whose scores all underflow from dividing zero by zero.
  if (renormalize || SCORING == Scoring::top_k_softmax)
    weight *= reciprocal(sum_across_lanes(weight) + 1e-20f);
  if (lane < TOP_K) {
    ids(token, lane) = expert;
    if (expert_scales.data) weight *= read_bias(&expert_scales(expert), expert_scale_type);
    weights(token, lane) = weight * scale;
  }
}
