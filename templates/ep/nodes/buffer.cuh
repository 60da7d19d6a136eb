// What the kernels of an exchange between nodes agree on.
//
// A rank sends one node buffer to each node, its own included, where the rank with the same place
// takes it in. That rank's peers on the node fetch their rows from it, and it later returns their
// sums.
#pragma once
#include "ep/exchange.cuh"

// clang-format off
constexpr int NODE_SIZE = {{NODE_SIZE}};
// clang-format on
static_assert(RANKS % NODE_SIZE == 0, "nodes are of one size");
constexpr int NODES = RANKS / NODE_SIZE;

using NodeCall = Meetings<NODE_SIZE, MAX_EXCHANGE_BLOCKS>;

// The first of the TP ranks that have a place's expert. For no place it is past all ranks.
WS_INLINE int first_owner_of(int place) {
  const uint32 expert = expert_at(place);
  return expert < EXPERTS ? expert / LOCAL_EXPERTS * TP : RANKS;
}

// It has an entry for each of `capacity` tokens, which are in their sender's order. Without the
// messages it is a request for their sums.
struct NodeBuffer {
  uint8* start;
  int capacity;

  // The entries that are taken.
  WS_INLINE int* count() const { return reinterpret_cast<int*>(start); }
  // Of the sender's run for each of all experts.
  WS_INLINE int* lengths() const { return count() + 1; }
  // By entry: the token's index on its sender.
  WS_INLINE int* tokens() const { return lengths() + EXPERTS; }
  WS_INLINE int* places(int entry) const { return tokens() + capacity + entry * TOP_K; }
  WS_INLINE float* weights(int entry) const {
    return reinterpret_cast<float*>(places(capacity + entry));
  }
  WS_INLINE uint8* message(int entry, int bytes) const {
    const int head = ceil_div(1 + EXPERTS + capacity * (1 + 2 * TOP_K), 32) * 128;
    return start + head + static_cast<int64>(entry) * bytes;
  }
};
