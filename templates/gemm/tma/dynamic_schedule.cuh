// Which tiles a cluster takes. Given an atomic counter that starts at zero, it fetches the next
// index whenever its producers are free.
//
// Routed groups make tiles of unequal cost. With a static schedule, the blocks that share an
// operand then drift apart and each read it from memory. With a dynamic one, neighbouring tiles
// start together.
#pragma once
#include "gemm/scheduler.cuh"
#include "gemm/tma/pipeline.cuh"

// Each producer warp has one, and all of a cluster get the same numbers.
template <class Hooks>
class DynamicSchedule {
 public:
  WS_INLINE DynamicSchedule(Shared& shared, int* counter, const Hooks& hooks)
      : broadcast(shared.broadcast), counter(counter), fixed{hooks} {}

  WS_INLINE int next() {
    // Blocks that start together need not ask for their first tile.
    const bool is_fixed = !MAY_BE_DYNAMIC || !counter || (Hooks::IS_FIRST && !has_begun);
    has_begun = true;
    if (is_fixed) return fixed.next();
    const int dealt = Hooks::IS_FIRST ? fixed.hooks.blocks() / CLUSTER : 0;
    const uint32 number = CLUSTER == 1 ? fetch_alone() : fetch_as_pair();
    phase ^= 1;
    // Whatever the counter holds, the index is not negative.
    return dealt + (number < 1 << 30 ? number : 1 << 30);
  }

 private:
  // One warp may still be reading the last number, so there are two places.
  WS_INLINE uint32 fetch_alone() {
    if (thread_index() == CONSUMER_THREADS)
      broadcast.numbers[phase] = ws::atomic_fetch_increment(counter);
    sync_warp();
    sync_threads<PRODUCER_WARPS * WARP_SIZE>(TILE_FETCHED);
    return ws::shuffle(broadcast.numbers[phase], 0);
  }

  // The first block fetches for both.
  WS_INLINE uint32 fetch_as_pair() {
    if (thread_index() == CONSUMER_THREADS) {
      broadcast.sent.arrive_expecting(sizeof(broadcast.numbers));
      if (rank_in_cluster() == 0) {
        broadcast.read.wait(phase ^ 1);
        const float words[4] = {bit_cast<float>(ws::atomic_fetch_increment(counter))};
#pragma unroll
        for (int rank = 0; rank < CLUSTER; ++rank)
          send_to_block(address_in_block(broadcast.numbers, rank), words,
                        address_in_block(&broadcast.sent, rank));
      }
    }
    sync_warp();
    broadcast.sent.wait(phase);
    const uint32 number = ws::shuffle(broadcast.numbers[0], 0);
    if (lane_index() == 0) broadcast.read.arrive_in_block(0);
    return number;
  }

  TileBroadcast& broadcast;
  int* const counter;
  StaticSchedule<Hooks> fixed;
  bool has_begun = false;
  int phase = 0;
};
