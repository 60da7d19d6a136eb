// What the kernels of the high-throughput exchange agree on.
//
// `count` gives each slot its position among its sender's rows, and `share` tells each rank where
// each sender's rows start. A token's row is then known wherever the token travels.
#pragma once
#include "include/signal.cuh"

// clang-format off
constexpr int NODE_SIZE = {{NODE_SIZE}};
// clang-format on

// A token's `places` are these three lists, each with an entry for each slot.
enum Place { EXPERT, RANK_POSITION, EXPERT_POSITION };

// The words that `share` writes. Python and the host read them too.
template <class Word>
struct Table {
  Word* words;
  int ranks, local_experts;

  // The number of the call that made it, which is the same on all ranks.
  WS_INLINE Word& stamp() const { return words[0]; }
  WS_INLINE Word& most_tokens() const { return words[1]; }
  // Where a sender's rows end, if a token has one row.
  WS_INLINE Word& rank_end(int sender) const { return words[2 + sender]; }
  WS_INLINE Word& count(int expert) const { return words[2 + ranks + expert]; }
  // Where an expert's rows end, if a slot has one. The next expert's start at an aligned row.
  WS_INLINE Word& end(int expert) const { return count(local_experts + expert); }
  WS_INLINE Word& tokens(int sender) const { return count(2 * local_experts + sender); }
  WS_INLINE Word& start(int sender, int expert) const {
    return tokens(ranks + sender * local_experts + expert);
  }

  WS_INLINE int rows(bool is_expanded) const {
    return is_expanded ? end(local_experts - 1) : rank_end(ranks - 1);
  }
};
