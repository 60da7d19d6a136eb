// The counters for the dynamic schedules of a layer's two GEMMs; see gemm/tma/dynamic_schedule.cuh.
#pragma once
#include "include/numeric.cuh"

// For the kernel that lays out the rows. Outside a layer there are no counters.
WS_INLINE void clear_tile_counters(const View<int32>& tile_counters) {
  if (tile_counters.data && block_index() == 0 && thread_index() < 2)
    tile_counters(thread_index()) = 0;
}
