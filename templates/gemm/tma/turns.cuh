// Which units a cluster takes. Given a counter that starts at zero, it draws the next one whenever
// its loaders are free.
//
// Routed groups make tiles of unequal cost. With fixed turns, the blocks that share an operand then
// drift apart and each read it from memory. Blocks that draw start neighbouring units together.
#pragma once
#include "gemm/scheduler.cuh"
#include "gemm/tma/pipeline.cuh"

// Each loader warp has one, and all of a cluster get the same numbers.
template <class Link>
class Turns {
 public:
  WS_INLINE Turns(Shared& shared, int* counter) : drawn(shared.drawn), counter(counter) {}

  WS_INLINE int next() {
    // Blocks that start together need not ask for their first unit.
    const bool is_fixed = !MAY_DRAW || !counter || (Link::IS_FIRST && !has_begun);
    has_begun = true;
    if (is_fixed) return fixed.next();
    const uint32 number = CLUSTER == 1 ? draw_alone() : draw_as_pair();
    parity ^= 1;
    // Whatever the counter holds, the unit is not negative.
    return (Link::IS_FIRST ? block_count() / CLUSTER : 0) + (number < 1 << 30 ? number : 1 << 30);
  }

 private:
  // One warp may still be reading the last number, so there are two places.
  WS_INLINE uint32 draw_alone() {
    if (thread_index() == MATH_THREADS) drawn.numbers[parity] = take_number(counter);
    sync_warp();
    sync_threads<LOADER_WARPS * WARP_SIZE>(UNIT_DRAWN);
    return from_lane(drawn.numbers[parity], 0);
  }

  // The first block draws for both.
  WS_INLINE uint32 draw_as_pair() {
    if (thread_index() == MATH_THREADS) {
      drawn.sent.arrive_expecting(sizeof(drawn.numbers));
      if (rank_in_cluster() == 0) {
        drawn.read.wait(parity ^ 1);
        const float words[4] = {bit_cast<float>(take_number(counter))};
#pragma unroll
        for (int rank = 0; rank < CLUSTER; ++rank)
          send_to_block(address_in_block(drawn.numbers, rank), words,
                        address_in_block(&drawn.sent, rank));
      }
    }
    sync_warp();
    drawn.sent.wait(parity);
    const uint32 number = from_lane(drawn.numbers[0], 0);
    if (lane_index() == 0) drawn.read.arrive_in_block(0);
    return number;
  }

  Drawn& drawn;
  int* const counter;
  FixedTurns<Link> fixed;
  bool has_begun = false;
  int parity = 0;
};
