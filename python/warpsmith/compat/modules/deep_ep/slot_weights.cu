// clang-format off
/* warpsmith
format = 1
kernel = "slot_weights"
about = "moves the weights of a combine's own ids to the slots that the dispatch gave those experts"
threads = 128

[parameters]
ID = { type = "dtype" }
WEIGHT = { type = "dtype" }

[arguments]
places = "View<const int32>"
ids = "View<const ID>"
weights = "View<const WEIGHT>"
out = "View<fp32>"
tokens = "int32"
top_k = "int32"
*/
#include "include/tile.cuh"

constexpr int THREADS = {{threads}};
// As in ep/exchange.cuh.
constexpr int POSITION_BITS = 20;

// A thread to a slot. The slot of an expert that `ids` no longer names gets the weight 0.
WS_KERNEL slot_weights({{arguments}}) {
  // clang-format on
  const int index = THREADS * block_index() + thread_index();
  const int token = index / top_k, slot = index % top_k;
  if (token >= tokens) return;
  const auto dispatched = [&](int at) { return places(token, at) >> POSITION_BITS; };
  const int expert = dispatched(slot);
  bool is_first = true;
  for (int other = 0; other < slot; ++other) is_first &= dispatched(other) != expert;
  float sum = 0.0f;
  for (int other = 0; other < top_k && expert >= 0; ++other) {
    const bool has_stayed = dispatched(other) == expert;
    if (ids(token, other) == expert && (has_stayed ? other == slot : is_first))
      sum += widen(weights(token, other));
  }
  out(token, slot) = sum;
}
