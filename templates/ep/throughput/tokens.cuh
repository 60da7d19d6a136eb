// A token's message: its values, and then its scales. Neither is looked into.
#pragma once
#include "ep/throughput/rounds.cuh"

// A warp's part of one.
WS_INLINE void write_message(uint8* message, const View<const uint8>& x,
                             const View<const int32>& scales, int origin, int token, int chunk,
                             int vectors, int scale_words) {
  const Chunk held(x.row(origin, token), chunk, vectors);
  int* const words = reinterpret_cast<int*>(message + vectors * sizeof(Vec));
  for (int word = chunk * WARP_SIZE + lane_index(); word < scale_words;
       word += ceil_div(vectors, CHUNK) * WARP_SIZE)
    words[word] = scales(origin, token, word);
  held.write_to(message);
}
