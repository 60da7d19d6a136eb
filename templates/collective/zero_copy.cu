// clang-format off
/* warpsmith
format = 1
kernel = "zero_copy"
about = "all-reduce in which each rank reads one slice of every input, and writes its sum to every result"

[parameters]
RANKS = { type = "int", min = 1, max = 16, about = "ranks of the group" }
#include "collective/sum_parameters.toml"
MULTICAST = { type = "bool", default = false, about = "the switch adds and delivers" }

[arguments]
#include "include/signal_arguments.toml"
input = "View<const uint8>"
out = "View<uint8>"
bytes = "int32"
terms = "Symmetric"
sums = "Symmetric"
*/
#include "collective/span.cuh"
#include "collective/sum.cuh"

constexpr int RANKS = {{RANKS}};
using Sum = SumOf<{{DTYPE}}, {{ACCUMULATOR}}, 4>;
// clang-format on

using Vec = Sum::Vec;

WS_INLINE Vec* vectors(uint8* bytes) { return reinterpret_cast<Vec*>(bytes); }

// clang-format off
{{#if MULTICAST}}
WS_INLINE void fence_multicast() { fence_aliases(); }

WS_INLINE Vec sum_of(const Symmetric& terms, int index) {
  return load_sum<{{DTYPE}}>(vectors(terms.everywhere) + index);
}

WS_INLINE void deliver(const Symmetric& sums, int, int index, const Vec& sum) {
  store_everywhere(vectors(sums.everywhere) + index, sum);
}
{{else}}
WS_INLINE void fence_multicast() {}

WS_INLINE Vec sum_of(const Symmetric& terms, int index) {
  return sum_over_ranks<Sum, RANKS>([&](int peer) { return vectors(terms.at[peer])[index]; });
}

WS_INLINE void deliver(const Symmetric& sums, int rank, int index, const Vec& sum) {
#pragma unroll UNROLLED_RANKS<RANKS>
  for (int steps = 0; steps < RANKS; ++steps) vectors(sums.at[peer_after<RANKS>(rank, steps)])[index] = sum;
}
{{/if}}
// clang-format on

// clang-format off
extern "C" __global__ void __launch_bounds__(1024, 1) zero_copy({{arguments}}) {
  // clang-format on
  Call<RANKS> call(scratch, status, rank, signature, deadline_ms, flagged_words);
  const int count = ceil_div(bytes, sizeof(Vec)), slice = ceil_div(count, RANKS);
  // A tensor that is not symmetric is given as `input` or `out`, and passes through the scratch.
  const auto copy = [&](const Span<4>& from, const Span<4>& to) {
    for_each_index(slice, [&](int offset) {
#pragma unroll 1
      for (int index = offset; index < count; index += slice) to.write(index, from.read(index));
    });
  };

  fence_multicast();
  if (!call.enter()) return;
  if (input.data) {
    copy({input.data, bytes}, {terms.at[rank], bytes});
    fence_multicast();
    if (!call.sync_ranks()) return;
  }
  fence_multicast();
  for_each_index(ws::min(slice, count - rank * slice), [&](int offset) {
    // A last vector is read whole, as symmetric memory ends at a whole page.
    const int index = rank * slice + offset;
    const Vec sum = sum_of(terms, index);
    if (index < bytes / sizeof(Vec)) return deliver(sums, rank, index, sum);
#pragma unroll 1
    for (int peer = 0; peer < RANKS; ++peer) Span<4>(sums.at[peer], bytes).write(index, sum);
  });
  fence_multicast();
  if (!call.sync_ranks()) return;
  fence_multicast();
  if (out.data) copy({sums.at[rank], bytes}, {out.data, bytes});
  call.finish();
}
