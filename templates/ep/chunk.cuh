// How a warp copies a part of a row.
#pragma once
#include "include/numeric.cuh"

using Vec = Vector<uint32, 4>;
// Vectors that a lane has in flight when it copies, and those of its warp.
constexpr int DEPTH = 4;
constexpr int CHUNK = DEPTH * WARP_SIZE;

// One warp's part of a row of `vectors`.
struct Chunk {
  WS_INLINE Chunk(const void* row, int index, int vectors, bool is_streamed = false)
      : first(index * CHUNK + lane_index()), vectors(vectors) {
    const Vec* const from = static_cast<const Vec*>(row) + first;
#pragma unroll
    for (int i = 0; i < DEPTH; ++i)
      if (first + i * WARP_SIZE < vectors)
        held[i] = is_streamed ? load_streaming(from + i * WARP_SIZE) : from[i * WARP_SIZE];
  }

  WS_INLINE void write_to(void* row) const {
#pragma unroll
    for (int i = 0; i < DEPTH; ++i)
      if (first + i * WARP_SIZE < vectors)
        store(static_cast<uint32*>(row) + 4 * (first + i * WARP_SIZE), held[i]);
  }

 private:
  const int first, vectors;
  Vec held[DEPTH] = {};
};

WS_INLINE int first_lane_of(uint32 lanes) { return ws::popcount(~lanes & (lanes - 1)); }
