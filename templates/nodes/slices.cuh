// A caller's tensor, cut into slices. Slice `part * NODE_SIZE + peer` is that peer's business.
#pragma once
#include "collective/span.cuh"

struct Slices {
  const uint8* start;
  int64 pitch;
  int bytes;
  // Of all together, if the last ones are short; else zero.
  int total;

  WS_INLINE int vectors() const { return ceil_div(bytes, Span<4>::VECTOR_BYTES); }

  WS_INLINE Span<4> operator[](int slice) const {
    return Span<4>(start + slice * pitch,
                   total ? ws::clamp(total - slice * pitch, 0, bytes) : bytes);
  }
};
