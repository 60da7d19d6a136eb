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
  // The last barrier of whole grids, above the ranks that block 0 has decided to do without.
  alignas(128) uint64 absent;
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
template <int RANKS, int MAX_BLOCKS = 128>
class Call {
  using Signals = SignalsFor<MAX_BLOCKS>;

 public:
  static constexpr int SIGNAL_BYTES = 160 * MAX_BLOCKS;
  static_assert(sizeof(Signals) <= SIGNAL_BYTES, "the host reserves this much");

  // Shared memory for a barrier of grids: who is missing by rank, and then whether the group has
  // failed.
  using MissingRanks = bool[RANKS + 1];

  static WS_INLINE bool has_failed(const Symmetric& scratch, int rank) {
    return load_relaxed(&reinterpret_cast<const Signals*>(scratch.at[rank])->failure) != 0;
  }

  // `status` is a word of host memory. `signature` stands for all that the ranks must agree on.
  WS_INLINE Call(const Symmetric& scratch, View<int64> status, int rank, int signature,
                 int deadline_ms, bool shares_gpu, int flagged_words)
      : rank(rank),
        flagged_words(flagged_words),
        scratch(scratch),
        status(reinterpret_cast<uint64*>(status.data)),
        signature(signature),
        deadline_ms(deadline_ms) {
    // An early next kernel could take the room that another rank on this GPU still needs.
    if (!shares_gpu) ws::pdl_launch_dependents();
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

  // A bit for each other rank whose entry is not zero. There may be no `masked`.
  WS_INLINE uint32 ranks_in(View<int32> masked) const {
    const int peer = lane_index();
    return ws::ballot(masked.data && peer < RANKS && peer != rank && masked(peer) != 0);
  }

  // The first half of a barrier of all blocks on all ranks but the `absent`. The second half may
  // be in a later launch, which then counts as the same call.
  WS_INLINE void arrive(uint32 absent) const {
    const int peer = thread_index();
    await_own_writes();
    sync_block();
    if (peer >= RANKS || absent >> peer & 1 || !is_sound) return;
    if (block_index() == 0) store_relaxed(entered(peer, rank), entry());
    store_release(&signals(peer).arrived[block_index()][rank], counts.at[1] + 1);
  }

  // The second half. With `masked`, a rank that is late joins it and `absent`, and the call goes
  // on. `waited` gains nanoseconds by rank.
  WS_INLINE bool await_arrivals(MissingRanks& is_missing, uint32& absent, View<int32> masked,
                                View<int64> waited) {
    const uint64 barrier = ++counts.at[1];
    const int thread = fresh(thread_index());
    if (thread <= RANKS) is_missing[thread] = absent >> thread & 1;
    sync_block();
    // Blocks could disagree on who is late, so one decides for all.
    const bool is_told = masked.data && block_index() != 0;
    // A warp takes one peer at a time, and a lane one of its blocks.
    const int items = is_told ? 0 : RANKS * ceil_div(block_count(), WARP_SIZE);
#pragma unroll 1
    for (int item = thread / WARP_SIZE; item < items; item += thread_count() / WARP_SIZE) {
      const int peer = item % RANKS, block = item / RANKS * WARP_SIZE + lane_index();
      if (absent >> peer & 1) continue;
      const bool is_timed = waited.data && block_index() == 0 && item < RANKS;
      const uint64 started = is_timed ? nanoseconds() : 0;
      if (block < block_count() && !await_block(peer, block, barrier, masked.data && peer != rank))
        is_missing[is_sound ? peer : RANKS] = true;
      sync_warp();
      if (is_timed && lane_index() == 0) waited(peer) += nanoseconds() - started;
    }
    uint64* decision = &signals(rank).absent;
    if (is_told && thread <= RANKS) {
      while (!wait([&] { return load_relaxed(decision) >> (RANKS + 1) == barrier ? -1 : rank; },
                   true) &&
             is_sound) {
      }
      is_missing[thread] = !is_sound || load_acquire(decision) >> thread & 1;
    }
    acquire_block_words();
    await_own_writes();
    sync_block();
    absent = ws::ballot(lane_index() <= RANKS && is_missing[lane_index()]);
    if (masked.data && !is_told && thread < RANKS && absent >> thread & 1) masked(thread) = 1;
    if (masked.data && !is_told && thread == 0)
      store_release(decision, barrier << (RANKS + 1) | absent);
    return absent >> RANKS == 0;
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
  WS_INLINE void finish() const {
    sync_block();
    Vector<uint64, 2>* all = signals(rank).counts;
    if (thread_index() == 0) all[block_index()].at[1] = counts.at[1];
    for (int block = block_index() + thread_index() * block_count(); block < MAX_BLOCKS;
         block += thread_count() * block_count())
      all[block].at[0] = counts.at[0] + 1;
    renew_old_flags();
  }

  // The same for an op whose barriers are all of whole grids, so that all blocks have one count.
  WS_INLINE void finish_as_grid() const {
    sync_block();
#pragma unroll 1
    for (int block = block_index() + fresh(thread_index()) * block_count(); block < MAX_BLOCKS;
         block += thread_count() * block_count())
      signals(rank).counts[block] = {counts.at[0] + 1, counts.at[1]};
  }

 private:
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

  // The peer's first block has also said which call it is in.
  WS_INLINE bool await_block(int peer, int block, uint64 barrier, bool is_lenient) {
    const uint64* arrived = &signals(rank).arrived[block][peer];
    const auto poll = [&] {
      const uint64 seen = load_relaxed(arrived);
      const int awaited = block == 0 ? poll_entry(peer) : -1;
      return seen >= barrier ? awaited : peer;
    };
    if (!wait(poll, is_lenient)) return false;
    acquire_word(arrived);
    return true;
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
