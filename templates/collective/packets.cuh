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

  // Its number from the start of the area.
  WS_INLINE int place(int slot) const { return half + slot; }

  WS_INLINE void send(int peer, int slot, const Payload& payload) const {
    store_relaxed(at(peer, slot), wrap(payload));
  }

  WS_INLINE void send_to_others(int slot, const Payload& payload) const {
#pragma unroll
    for (int steps = 1; steps < RANKS; ++steps)
      send(peer_after<RANKS>(call.rank, steps), slot, payload);
  }

  WS_INLINE bool receive(int sender, int slot, Payload& payload) const {
    return call.wait(
        [&] { return unwrap(load_relaxed(at(call.rank, slot)), payload) ? -1 : sender; });
  }

  // Replaces this rank's `payload` by the sum over all. Rank r's lies in `slot + r * pitch`.
  template <class Sum>
  WS_INLINE bool receive_sum(int slot, int pitch, Payload& payload) const {
    Sum sum;
#pragma unroll 1
    for (int first = 0; first < RANKS; first += BATCH) {
      Payload terms[BATCH];
      const auto poll = [&] {
        Packet packets[BATCH];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
          packets[i] = wrap(payload);
          if (first + i < RANKS && first + i != call.rank)
            packets[i] = load_relaxed(at(call.rank, slot + (first + i) * pitch));
        }
        int awaited = -1;
#pragma unroll
        for (int i = 0; i < BATCH; ++i)
          if (!unwrap(packets[i], terms[i])) awaited = first + i;
        return awaited;
      };
      if (!call.wait(poll)) return false;
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (first + i < RANKS) sum.add(terms[i]);
    }
    payload = sum.result();
    return true;
  }

 private:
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
