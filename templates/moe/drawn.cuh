// The counters from which a layer's two products draw their tiles; see gemm/tma/turns.cuh.
#pragma once
#include "include/numeric.cuh"

// For the kernel that lays out the rows. Outside a layer there are no counters.
WS_INLINE void clear_drawn(const View<int32>& drawn) {
  if (drawn.data && block_index() == 0 && thread_index() < 2) drawn(thread_index()) = 0;
}
