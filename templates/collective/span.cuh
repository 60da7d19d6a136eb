// A caller's tensor as vectors of a few words, whatever its alignment and length, and the walk of a
// grid over them.
#pragma once
#include "include/signal.cuh"

template <int WORDS>
struct Span {
  using Vec = Vector<uint32, WORDS>;
  static constexpr int VECTOR_BYTES = sizeof(Vec);

  WS_INLINE Span(const void* data, int bytes)
      : data(static_cast<uint8*>(const_cast<void*>(data))), bytes(bytes) {}

  WS_INLINE int vectors() const { return ceil_div(bytes, VECTOR_BYTES); }

  // Bytes past the end are zero.
  WS_INLINE Vec read(int index) const {
    if (is_whole(index)) return reinterpret_cast<const Vec*>(data)[index];
    Vec vector = {};
#pragma unroll 1
    for (int at = end_of(index) - 1; at >= index * VECTOR_BYTES; --at) {
#pragma unroll
      for (int i = WORDS - 1; i > 0; --i) vector.at[i] = vector.at[i] << 8 | vector.at[i - 1] >> 24;
      vector.at[0] = vector.at[0] << 8 | data[at];
    }
    return vector;
  }

  // Bytes past the end are dropped.
  WS_INLINE void write(int index, Vec vector) const {
    if (is_whole(index)) {
      reinterpret_cast<Vec*>(data)[index] = vector;
      return;
    }
#pragma unroll 1
    for (int at = index * VECTOR_BYTES; at < end_of(index); ++at) {
      data[at] = vector.at[0];
#pragma unroll
      for (int i = 0; i < WORDS - 1; ++i) vector.at[i] = vector.at[i] >> 8 | vector.at[i + 1] << 24;
      vector.at[WORDS - 1] >>= 8;
    }
  }

  WS_INLINE bool is_whole(int index) const {
    return index < bytes / VECTOR_BYTES && reinterpret_cast<uint64>(data) % VECTOR_BYTES == 0;
  }

 private:
  WS_INLINE int end_of(int index) const { return ws::min((index + 1) * VECTOR_BYTES, bytes); }

  uint8* const data;
  const int bytes;
};

// A thread gets the same indices on every rank, so a barrier of blocks covers their data.
template <class Visit>
WS_INLINE void for_each_index(int count, Visit visit) {
#pragma unroll 1
  for (int index = block_index() * thread_count() + thread_index(); index < count;
       index += block_count() * thread_count())
    visit(index);
}

// Ranks start at different peers, so that they do not all use the same link at once.
template <int RANKS>
WS_INLINE int peer_after(int rank, int steps) {
  return rank + steps < RANKS ? rank + steps : rank + steps - RANKS;
}

// How far a loop over the ranks is unrolled. The addresses of more would not fit the registers.
template <int RANKS>
constexpr int UNROLLED_RANKS = RANKS <= 8 ? RANKS : 2;

// Does `write(peer, read(peer))` for every rank from FIRST steps after this one, with several reads
// in flight.
template <int RANKS, int FIRST = 0, class Read, class Write>
WS_INLINE void move_for_each_rank(int rank, Read read, Write write) {
  constexpr int AT_ONCE = ws::min(RANKS, RANKS <= 8 ? 4 : 2);
#pragma unroll 1
  for (int first = FIRST; first < RANKS; first += AT_ONCE) {
    Span<4>::Vec vectors[AT_ONCE];
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i)
      if (first + i < RANKS) vectors[i] = read(peer_after<RANKS>(rank, first + i));
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i)
      if (first + i < RANKS) write(peer_after<RANKS>(rank, first + i), vectors[i]);
  }
}
