// What Packets offers, for plain vectors: terms go to an inbox, and sums lie in the staging area. A
// barrier must come between sending and receiving.
#pragma once
#include "collective/packets.cuh"

template <int RANKS>
struct Boxes {
  using Vec = Vector<uint32, 4>;

  const Symmetric &inbox, &staging;
  const int rank;

  WS_INLINE static int slot_of(int sender, int index) {
    return Packets<RANKS>::slot_of(sender, index);
  }

  WS_INLINE void send(int peer, int slot, const Vec& vector) const {
    store(at(inbox, peer, slot)->at, vector);
  }

  template <int COUNT, class Slot>
  WS_INLINE Vector<Vec, COUNT> receive_all(Slot slot) const {
    Vector<Vec, COUNT> vectors;
#pragma unroll
    for (int i = 0; i < COUNT; ++i) vectors.at[i] = load<4>(at(inbox, rank, slot(i))->at);
    return vectors;
  }

  // What all ranks need stays with its sender, as one copy leaves more of the cache than one each.
  WS_INLINE void send_to_all(int slot, const Vec& vector) const {
    store(at(staging, rank, slot)->at, vector);
  }

  template <int COUNT, class Slot>
  WS_INLINE Vector<Vec, COUNT> receive_shared(Slot slot) const {
    Vector<Vec, COUNT> vectors;
#pragma unroll
    for (int i = 0; i < COUNT; ++i)
      vectors.at[i] = load<4>(at(staging, sender_of(slot(i)), slot(i))->at);
    return vectors;
  }

 private:
  WS_INLINE static int sender_of(uint32 slot) { return slot / Packets<RANKS>::STRETCH % RANKS; }

  WS_INLINE static Vec* at(const Symmetric& area, int peer, int slot) {
    return reinterpret_cast<Vec*>(area.at[peer]) + slot;
  }
};
