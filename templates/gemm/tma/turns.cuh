// Which units a block takes. Given a counter that starts at zero, it draws the next one whenever
// its loaders are free.
//
// Routed groups make tiles of unequal cost. With fixed turns, the blocks that share an operand then
// drift apart and each read it from memory. Blocks that draw start neighbouring units together.
#pragma once
#include "gemm/scheduler.cuh"
#include "gemm/tma/pipeline.cuh"

// Each loader warp has one, and all get the same numbers.
template <class Link>
class Turns {
 public:
  WS_INLINE Turns(Shared& shared, int* counter) : shared(shared), counter(counter) {}

  WS_INLINE int next() {
    if (!MAY_DRAW || !counter) return fixed.next();
    // Blocks that start together need not ask for their first unit.
    if (draws++ == 0 && Link::IS_FIRST) return block_index();
    // A warp may still be reading the last number.
    uint32& number = shared.drawn[draws % 2];
    if (thread_index() == MATH_THREADS) number = take_number(counter);
    sync_warp();
    sync_threads<LOADER_WARPS * WARP_SIZE>(UNIT_DRAWN);
    // Whatever the counter holds, the unit is not negative.
    const int drawn = from_lane(number < 1 << 30 ? number : 1 << 30, 0);
    return Link::IS_FIRST ? block_count() + drawn : drawn;
  }

 private:
  Shared& shared;
  int* const counter;
  FixedTurns<Link> fixed;
  uint32 draws = 0;
};
