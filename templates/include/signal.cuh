// How the kernels of several ranks wait for each other, and give up together.
//
// All counts live on the device, so a replayed graph gets fresh ones. Every call waits until all
// ranks have entered it. So no rank is ever two calls ahead, and whatever alternates between two
// places by the epoch's parity is free again when its turn comes.
#pragma once
#include "include/numeric.cuh"
// clang-format off
#include "include/{{vendor}}_system.cuh"
// clang-format on

// Lies at the start of an op's scratch, and starts as zeros.
template <int MAX_BLOCKS>
struct SignalsFor {
  // Why the group has failed, as the host reads it; else zero. Any rank may write it.
  alignas(128) uint64 failure;
  // By parity and rank: the epoch that the rank has entered, above its call's signature.
  alignas(128) uint64 entered[2][MAX_RANKS];
  // The last meeting, above the ranks that block 0 has decided to do without.
  alignas(128) uint64 absent;
  // The blocks of this rank's present meeting. See Seats in meeting.cuh.
  alignas(128) uint64 seats;
  // By rank: meetings that all its blocks have come to, above the number that stay after the last.
  alignas(128) uint64 met[MAX_RANKS];
  // By block: calls and barriers so far. No other rank touches them.
  Vector<uint64, 2> counts[MAX_BLOCKS];
  // By block and rank: barriers that the rank's block has come to.
  uint64 arrived[MAX_BLOCKS][MAX_RANKS];
};

// Just short of wrapping, so that every group wraps in its first calls and not only after hours.
constexpr uint32 FIRST_EPOCH = -8u;

enum Cause {
  LATE = 1,
  OTHER_CALL = 2,
  TOO_MANY_TOKENS = 3,
  TOO_MANY_ROWS = 4,
  TOO_MANY_FOR_NODE = 5,
  SILENT = 6
};

// A failure is its cause, the rank that reports it and the rank at fault, in a byte each. With this
// bit they are numbered in the group, and else in their node.
constexpr uint32 OF_GROUP = 1 << 24;

// A call's signature, with a word of device memory on which the ranks must agree as well.
WS_INLINE int signature_with(int signature, const View<const int32>& agreed) {
  if (!agreed.data) return signature;
  ws::pdl_wait();
  return signature ^ agreed(0);
}

// How one launch synchronises with the same launch on the other ranks, which has the same grid.
// A wait that gives false has failed the group, and the kernel must end without waiting again.
//
// A kernel admits the next one only after its last wait. That one's blocks would else hold the free
// multiprocessors, which a kernel of another stream may need before the awaited rank can come.
template <int RANKS, int MAX_BLOCKS = 128>
class Call {
 public:
  using Signals = SignalsFor<MAX_BLOCKS>;
  static constexpr int SIGNAL_BYTES = 160 * MAX_BLOCKS;
  static_assert(sizeof(Signals) <= SIGNAL_BYTES, "the host reserves this much");

  static WS_INLINE bool has_failed(const Symmetric& scratch, int rank) {
    return load_relaxed(&reinterpret_cast<const Signals*>(scratch.at[rank])->failure) != 0;
  }

  // `status` is a word of host memory. `signature` stands for all that the ranks must agree on.
  WS_INLINE Call(const Symmetric& scratch, View<int64> status, int rank, int signature,
                 int deadline_ms, int flagged_words)
      : rank(rank),
        flagged_words(flagged_words),
        scratch(scratch),
        status(reinterpret_cast<uint64*>(status.data)),
        signature(signature),
        deadline_ms(deadline_ms) {
    ws::pdl_wait();
    counts = signals(rank).counts[block_index()];
    is_sound = !has_failed(scratch, rank);
  }

  const int rank;
  // The op's scratch starts with this many 64-bit words whose upper halves are epochs.
  const int flagged_words;

  WS_INLINE uint32 epoch() const { return FIRST_EPOCH + static_cast<uint32>(counts.at[0]); }

  // Where the op's own part of a rank's scratch starts.
  template <class T>
  WS_INLINE T* scratch_of(int peer) const {
    return reinterpret_cast<T*>(scratch.at[peer] + SIGNAL_BYTES);
  }

  // The whole block waits until all ranks have entered, and then sees their earlier work.
  WS_INLINE bool enter() {
    const int peer = thread_index();
    if (peer < RANKS && block_index() == 0 && is_sound) store_release(entered(peer, rank), entry());
    if (peer < RANKS && await_entry(peer)) load_acquire(entered(rank, peer));
    return is_block_sound();
  }

  // The same in two halves, for kernels whose data carry their own flags. It orders no memory, and
  // holds up only the grid's last threads, which have the least to do.
  WS_INLINE void announce() const {
    if (announced_peer() < RANKS && is_sound)
      store_relaxed(entered(announced_peer(), rank), entry());
  }
  WS_INLINE void await_announcements() {
    if (announced_peer() < RANKS) await_entry(announced_peer());
  }

  // A barrier of the blocks of this index on all ranks. They then see each other's writes.
  WS_INLINE bool sync_ranks() {
    const uint64 barrier = ++counts.at[1];
    const int peer = thread_index();
    await_own_writes();
    sync_block();
    if (peer < RANKS) {
      store_release(&signals(peer).arrived[block_index()][rank], barrier);
      const uint64* arrived = &signals(rank).arrived[block_index()][peer];
      // A faster rank may be at the next barrier already.
      if (wait([&] { return load_relaxed(arrived) >= barrier ? -1 : peer; })) load_acquire(arrived);
    }
    return is_block_sound();
  }

  // Fails the group for what is no fault of timing.
  WS_INLINE void refuse(Cause cause, int culprit) const {
    fail(cause, culprit);
    store_relaxed(status, load_relaxed(&signals(rank).failure));
  }

  // The same for a rank of any node. This node's ranks start at `first`.
  WS_INLINE void refuse(Cause cause, int culprit, int first) const {
    tell_all(OF_GROUP | cause << 16 | (first + rank) << 8 | culprit);
    store_relaxed(status, load_relaxed(&signals(rank).failure));
  }

  // Repeats `poll` while it gives the rank that it is waiting for, and not -1. A lenient wait
  // ends at the deadline without failing the group.
  template <class Poll>
  WS_INLINE bool wait(Poll poll, bool is_lenient = false) {
    constexpr uint32 POLLS_BETWEEN_LOOKS = 64;
    uint64 started = 0;
    for (uint32 polls = 1; is_sound; ++polls) {
      const int awaited = poll();
      if (awaited < 0) return true;
      if (polls % POLLS_BETWEEN_LOOKS != 0) continue;
      const uint64 now = nanoseconds();
      if (started == 0) started = now;
      if (now - started > deadline_ms * 1000000ull) {
        if (is_lenient) return false;
        fail(LATE, first_absent_or(awaited));
      }
      is_sound = !has_failed(scratch, rank);
    }
    store_relaxed(status, load_relaxed(&signals(rank).failure));
    return false;
  }

  // The whole block calls this last. It also counts for absent blocks, as the next grid may differ.
  // A kernel without barriers need not keep their count in registers.
  template <bool HAS_BARRIERS = true>
  WS_INLINE void finish() const {
    sync_block();
    ws::pdl_launch_dependents();
    Vector<uint64, 2>* all = signals(rank).counts;
    if (HAS_BARRIERS && thread_index() == 0) all[block_index()].at[1] = counts.at[1];
    for (int block = block_index() + thread_index() * block_count(); block < MAX_BLOCKS;
         block += thread_count() * block_count())
      all[block].at[0] = counts.at[0] + 1;
    renew_old_flags();
  }

 protected:
  WS_INLINE Signals& signals(int peer) const {
    return *reinterpret_cast<Signals*>(scratch.at[peer]);
  }
  WS_INLINE uint64* entered(int owner, int peer) const {
    return &signals(owner).entered[epoch() % 2][peer];
  }
  WS_INLINE uint64 entry() const { return static_cast<uint64>(epoch()) << 32 | signature; }
  WS_INLINE int announced_peer() const {
    return (block_count() - block_index()) * thread_count() - 1 - thread_index();
  }

  WS_INLINE int poll_entry(int peer) const {
    const uint64 seen = load_relaxed(entered(rank, peer));
    if (seen == entry()) return -1;
    if (seen >> 32 == epoch()) fail(OTHER_CALL, peer);
    return peer;
  }

  WS_INLINE bool await_entry(int peer) {
    return wait([&] { return poll_entry(peer); });
  }

  // The awaited rank may itself be waiting for one that never came.
  WS_INLINE int first_absent_or(int awaited) const {
#pragma unroll 1
    for (int peer = 0; peer < RANKS; ++peer)
      if (peer != rank && load_relaxed(entered(rank, peer)) >> 32 != epoch()) return peer;
    return awaited;
  }

  WS_INLINE void fail(Cause cause, int culprit) const {
    tell_all(cause << 16 | rank << 8 | culprit);
  }

  // Unless there is an earlier failure to tell of.
  WS_INLINE void tell_all(int failure) const {
    if (load_relaxed(&signals(rank).failure) != 0) return;
#pragma unroll 1
    for (int peer = 0; peer < RANKS; ++peer) store_relaxed(&signals(peer).failure, failure);
  }

  // A flag that stayed for 2^32 calls would pass for a new one. So now and then a call looks at a
  // few, and gives those that are very old the epoch before its own.
  WS_INLINE void renew_old_flags() const {
    constexpr uint32 STEP = 256, OLD = 1 << 30;
    if (epoch() % STEP != 0 || block_index() != 0 || flagged_words == 0) return;
#pragma unroll 1
    for (uint32 i = thread_index(); i < STEP; i += thread_count()) {
      uint64* word = scratch_of<uint64>(rank) + (epoch() + i) % flagged_words;
      const uint64 seen = load_relaxed(word);
      // A faster rank may be writing the next epoch here.
      if (epoch() + 1 - static_cast<uint32>(seen >> 32) > OLD)
        replace_if_equal(word, seen, static_cast<uint64>(epoch() - 1) << 32);
    }
  }

  // Only the first warp has waited. The barrier that opens a barrier guards the next verdict.
  WS_INLINE bool is_block_sound() const {
    __shared__ bool verdict;
    if (thread_index() < WARP_SIZE) {
      const bool has_failed = ws::ballot(thread_index() < RANKS && !is_sound) != 0;
      if (thread_index() == 0) verdict = !has_failed;
    }
    sync_block();
    return verdict;
  }

  const Symmetric& scratch;
  uint64* const status;
  const uint32 signature;
  const uint32 deadline_ms;
  Vector<uint64, 2> counts;
  bool is_sound;
};
