// How dispatch and combine pass any number of tokens through a small staging area.
//
// A block works with the blocks of its index on the node's other ranks. In each round they take the
// same few tokens of each rank, fill boxes, wait for each other once, and empty them. Rounds use
// two sets of boxes in turn, and the boxes are mostly read back from the cache.
//
// Between nodes, a rank also acts for the rank with its place on each other node.
#pragma once
#include "ep/chunk.cuh"
#include "ep/throughput/layout.cuh"

// Of all the node's ranks in one round.
constexpr int MAX_SLOTS = 1024;

struct Round {
  // The node whose tokens it moves, the first of those, and the set of boxes.
  int origin, first, turn;
};

struct Rounds {
  const Table<const int> table;
  const int nodes;
  // This launch moves the tokens from `start` to `end`, so many at a time.
  const int start, end, step;

  WS_INLINE Rounds(Table<const int> table, int nodes, int start, int span, int most_step)
      : table(table),
        nodes(nodes),
        start(start),
        end(ws::clamp(table.most_tokens(), start, start + span)),
        step(ws::clamp(ceil_div(end - start, block_count()), 1, most_step)) {}

  WS_INLINE Round first() const { return {0, start + block_index() * step, 0}; }

  WS_INLINE Round after(Round round) const {
    if (round.origin + 1 < nodes) return {round.origin + 1, round.first, round.turn ^ 1};
    return {0, round.first + block_count() * step, round.turn ^ 1};
  }

  // A peer's tokens in a round, of which it may have none.
  WS_INLINE int tokens_of(int peer, Round round) const {
    const int all = ws::min(table.tokens(round.origin * NODE_SIZE + peer), end);
    return ws::clamp(all - round.first, 0, step);
  }

  // Fails the group unless the tensors have room. `first_rank` is that of this node.
  WS_INLINE bool fit(const Call<NODE_SIZE>& call, int first_rank, int bound, int rows,
                     bool is_expanded) const {
    const bool has_many = table.most_tokens() > bound;
    if (!has_many && table.rows(is_expanded) <= rows) return true;
    if (thread_index() != 0) return false;
    int culprit = has_many ? 0 : first_rank + call.rank;
    while (has_many && culprit + 1 < table.ranks && table.tokens(culprit) <= bound) ++culprit;
    call.refuse(has_many ? TOO_MANY_TOKENS : TOO_MANY_ROWS, culprit, first_rank);
    return false;
  }
};

// Calls `visit(item, part)` in one of the block's warps for each part of each item.
template <class Visit>
WS_INLINE void for_each_part(int items, int parts, Visit visit) {
#pragma unroll 1
  for (uint32 i = ws::shuffle(thread_index() / WARP_SIZE, 0); i < items * parts;
       i += thread_count() / WARP_SIZE)
    visit(i / parts, i % parts);
}

// Calls `visit` in all lanes with the `value` of each of the `lanes`.
template <class Visit>
WS_INLINE void for_each_lane(uint32 lanes, int value, Visit visit) {
#pragma unroll 1
  for (; lanes != 0; lanes &= lanes - 1) visit(ws::shuffle(value, first_lane_of(lanes)));
}
