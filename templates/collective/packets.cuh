// Data that carry their own flags, so that they need no fence and no second message. Each 64-bit
// word holds four bytes below the call's epoch. No value of the data has a special meaning.
#pragma once
#include "collective/span.cuh"
#include "collective/sum.cuh"

using Packet = Vector<uint64, 2>;
using Payload = Vector<uint32, 2>;

// The packets of one call, in the half of the area that its epoch's parity picks.
template <int RANKS>
class Packets {
 public:
  WS_INLINE explicit Packets(Call<RANKS>& call)
      : call(call), half(call.epoch() % 2 * (call.flagged_words / 4)) {}

  WS_INLINE Packet wrap(const Payload& payload) const {
    const uint64 flag = static_cast<uint64>(call.epoch()) << 32;
    return {flag | payload.at[0], flag | payload.at[1]};
  }

  // Where a sender's term goes. Senders take turns in stretches: those are long enough for a link,
  // and the terms of a sum lie at constant distances.
  static constexpr int STRETCH = 32;
  WS_INLINE static int slot_of(int sender, int index) {
    return (index / STRETCH * RANKS + sender) * STRETCH + index % STRETCH;
  }

  // Its number from the start of the area.
  WS_INLINE int place(int slot) const { return half + slot; }

  WS_INLINE void send(int peer, int slot, const Payload& payload) const {
    store_relaxed(at(peer, slot), wrap(payload));
  }

  WS_INLINE void send_to_others(int slot, const Payload& payload) const {
    // Or all peers' addresses would hold registers throughout the caller's loop.
    const int rank = fresh(call.rank);
#pragma unroll
    for (int steps = 1; steps < RANKS; ++steps) send(peer_after<RANKS>(rank, steps), slot, payload);
  }

  WS_INLINE void send_to_all(int slot, const Payload& payload) const {
    send_to_others(slot, payload);
    send(call.rank, slot, payload);
  }

  WS_INLINE bool receive(int sender, int slot, Payload& payload) const {
    return call.wait(
        [&] { return unwrap(load_relaxed(at(call.rank, slot)), payload) ? -1 : sender; });
  }

  // Several at once, whose senders take turns in stretches.
  template <int COUNT, class Slot>
  WS_INLINE Vector<Payload, COUNT> receive_all(Slot slot) const {
    Vector<Payload, COUNT> payloads = {};
    call.wait([&] {
      Packet packets[COUNT];
#pragma unroll
      for (int i = 0; i < COUNT; ++i) packets[i] = load_relaxed(at(call.rank, slot(i)));
      int awaited = -1;
#pragma unroll
      for (int i = 0; i < COUNT; ++i)
        if (!unwrap(packets[i], payloads.at[i])) awaited = i;
      if (awaited < 0) return -1;
      return RANKS == 2 ? 1 - call.rank : static_cast<int>(slot(awaited) / STRETCH % RANKS);
    });
    return payloads;
  }

  // Replaces this rank's `payload` by the sum of all terms of that index.
  template <class Sum>
  WS_INLINE bool receive_sum(int index, Payload& payload) const {
    const Packet* arriving = at(call.rank, slot_of(0, index));
    Sum sum;
#pragma unroll 1
    for (int first = 0; first < RANKS; first += POLLED) {
      Payload terms[POLLED];
      const auto poll = [&] {
        Packet packets[POLLED];
#pragma unroll
        for (int i = 0; i < POLLED; ++i) {
          packets[i] = wrap(payload);
          if (first + i < RANKS && first + i != call.rank)
            packets[i] = load_relaxed(arriving + (first + i) * STRETCH);
        }
        int awaited = -1;
#pragma unroll
        for (int i = 0; i < POLLED; ++i)
          if (!unwrap(packets[i], terms[i])) awaited = first + i;
        return awaited;
      };
      if (!call.wait(poll)) return false;
#pragma unroll
      for (int i = 0; i < POLLED; ++i)
        if (first + i < RANKS) sum.add(terms[i]);
    }
    payload = sum.result();
    return true;
  }

 private:
  // Sums that outlast a round of polls need registers too.
  static constexpr int POLLED = RANKS <= MAX_POLLED ? MAX_POLLED : 4;

  WS_INLINE Packet* at(int peer, int slot) const {
    return call.template scratch_of<Packet>(peer) + place(slot);
  }

  WS_INLINE bool unwrap(const Packet& packet, Payload& payload) const {
    payload = {static_cast<uint32>(packet.at[0]), static_cast<uint32>(packet.at[1])};
    return packet.at[0] >> 32 == call.epoch() && packet.at[1] >> 32 == call.epoch();
  }

  Call<RANKS>& call;
  const int half;
};
