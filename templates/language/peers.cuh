// Symmetric tensors, and signals between the ranks that hold them.
//
// Signals are counted on the device, by sender and by receiver, so a replayed graph needs nothing
// new. A wait that passes the group's deadline fails the group, as include/signal.cuh does.
#pragma once
#include "language/tensor.cuh"
// clang-format off
#include "include/{{vendor}}_system.cuh"
// clang-format on

namespace language {

constexpr int SIGNAL_SLOTS = 1024;

// Every rank has one, which starts as zeros. src/group/signal_pad.rs allocates it.
struct SignalPad {
  // Why the group has failed, as the host reads it; else zero. Any rank may write it.
  alignas(128) uint64 failure;
  // By the other rank. That one writes `arrived`, and only this one touches the rest.
  struct alignas(128) Slot {
    uint64 arrived[MAX_RANKS], sent[MAX_RANKS], awaited[MAX_RANKS];
  } signals[SIGNAL_SLOTS], barriers[SIGNAL_SLOTS];
};

// A thread's end of the link to one other rank.
struct Link {
  const Symmetric& pads;
  uint64* const status;
  const int rank, ranks, deadline_ms;

  WS_INLINE SignalPad& pad(int peer) const { return *reinterpret_cast<SignalPad*>(pads.at[peer]); }

  template <class SlotOf>
  WS_INLINE void send(int peer, const SlotOf& slot_of) const {
    store_release(&slot_of(pad(peer)).arrived[rank], ++slot_of(pad(rank)).sent[peer]);
  }

  template <class SlotOf>
  WS_INLINE bool receive(int peer, const SlotOf& slot_of) const {
    constexpr uint32 POLLS_BETWEEN_LOOKS = 64, LATE = 1;
    SignalPad::Slot& slot = slot_of(pad(rank));
    const uint64 wanted = ++slot.awaited[peer];
    uint64 started = 0;
    for (uint32 polls = 0; load_relaxed(&slot.arrived[peer]) < wanted; ++polls) {
      if (polls % POLLS_BETWEEN_LOOKS != 0) continue;
      const uint64 now = nanoseconds();
      if (started == 0) started = now;
      if (now - started > deadline_ms * 1000000ull) fail(LATE, peer);
      if (has_failed()) return false;
    }
    load_acquire(&slot.arrived[peer]);
    await_own_writes();
    return true;
  }

  // Unless there is an earlier failure to tell of.
  WS_INLINE void fail(uint32 cause, int culprit) const {
    if (load_relaxed(&pad(rank).failure) != 0) return;
#pragma unroll 1
    for (int peer = 0; peer < ranks; ++peer)
      store_relaxed(&pad(peer).failure, cause << 16 | rank << 8 | culprit);
  }

  // If so, the host is told.
  WS_INLINE bool has_failed() const {
    const uint64 failure = load_relaxed(&pad(rank).failure);
    if (failure != 0) store_relaxed(status, failure);
    return failure != 0;
  }

  WS_INLINE bool admits(int64 peer, int64 slot) const {
    constexpr uint32 NO_SUCH_SIGNAL = 8;
    if (peer >= 0 && peer < ranks && slot >= 0 && slot < SIGNAL_SLOTS) return true;
    fail(NO_SUCH_SIGNAL, rank);
    return !has_failed();
  }
};

namespace types {

template <class T, int RANK>
struct Peers : Tensor<T, RANK, true> {
  const int rank, ranks;
  const Symmetric& copies;
  const Link link;

  // The copy of a rank that does not exist has nothing in it.
  WS_INLINE Tensor<T, RANK, true> of(int64 peer) const {
    return this->moved_to(peer >= 0 && peer < ranks ? copies.at[peer] : nullptr);
  }
};

}  // namespace types

WS_INLINE int64 own_slot() {
  return (program_id(2) * num_programs(1) + program_id(1)) * num_programs(0) + program_id(0);
}

// Only the first warp has waited.
WS_INLINE bool is_block_sound(bool is_sound) {
  bool* const verdict = scratch<bool, 1>();
  if (thread_index() < WARP_SIZE) {
    const bool has_failed = ws::ballot(!is_sound) != 0;
    if (thread_index() == 0) *verdict = !has_failed;
  }
  sync_block();
  is_sound = *verdict;
  sync_block();
  return is_sound;
}

// Whoever waits for it then sees what this block has written.
template <class T, int RANK>
WS_INLINE void signal(const Peers<T, RANK>& peers, int64 to, int64 slot = own_slot()) {
  await_own_writes();
  sync_block();
  if (thread_index() == 0 && peers.link.admits(to, slot))
    peers.link.send(to, [=](SignalPad& pad) -> auto& { return pad.signals[slot]; });
}

// Takes one signal. It gives false if the group has failed.
template <class T, int RANK>
WS_INLINE bool wait(const Peers<T, RANK>& peers, int64 from, int64 slot = own_slot()) {
  const auto slot_of = [=](SignalPad& pad) -> auto& { return pad.signals[slot]; };
  return is_block_sound(thread_index() != 0 ||
                        (peers.link.admits(from, slot) && peers.link.receive(from, slot_of)));
}

// Of the blocks of this index on all ranks, which then see each other's writes.
template <class T, int RANK>
WS_INLINE bool barrier(const Peers<T, RANK>& peers) {
  const auto slot_of = [](SignalPad& pad) -> auto& { return pad.barriers[own_slot()]; };
  const int peer = thread_index();
  await_own_writes();
  sync_block();
  if (peer < peers.ranks) peers.link.send(peer, slot_of);
  return is_block_sound(peer >= peers.ranks || peers.link.receive(peer, slot_of));
}

}  // namespace language
