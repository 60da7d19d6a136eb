// Meetings of all blocks on all ranks. A rank counts its blocks on its own GPU, and the last to
// come sends one signal to each rank. That is one trip over the link.
//
// A kernel of another stream may hold multiprocessors until this one has ended, so that some blocks
// cannot start. The last blocks of the grid are then excused: they leave once they have arrived,
// and the others share out the rest of the work.
#pragma once
#include "include/signal.cuh"

// The word in which a rank counts its blocks. It is zero between meetings.
struct Seats {
  uint16 started, arrived, excused, unused;

  static constexpr uint64 ONE_STARTED = 1, ONE_ARRIVED = 1 << 16;
};

// Shared memory, through which the first warp tells its block how a meeting has ended.
struct Verdict {
  uint32 absent;
  // Those that go on, of which a group that has failed has none.
  int blocks;
};

// Ranks may have different grids.
template <int RANKS, int MAX_BLOCKS>
class Meetings : public Call<RANKS, MAX_BLOCKS> {
  using Base = Call<RANKS, MAX_BLOCKS>;
  using Base::counts, Base::is_sound, Base::signals;

 public:
  using Base::Base, Base::rank;

  // The first so many blocks of the grid are still at work.
  int blocks = block_count();

  // The same, for code that has no register to keep it in. It needs a meeting before it.
  static WS_INLINE int blocks_after_meeting(const Symmetric& scratch, int rank) {
    const auto* own = reinterpret_cast<const typename Base::Signals*>(scratch.at[fresh(rank)]);
    return static_cast<uint16>(own->met[rank]);
  }

  // A bit for each other rank whose entry is not zero. There may be no `masked`.
  WS_INLINE uint32 ranks_in(View<int32> masked) const {
    const int peer = lane_index();
    return ws::ballot(masked.data && peer < RANKS && peer != rank && masked(peer) != 0);
  }

  // Before the work that leads to a launch's first `arrive`, so that a slow block is not taken for
  // one that cannot start.
  WS_INLINE void take_seat() const {
    if (thread_index() == 0 && is_sound) fetch_add(&signals(rank).seats, Seats::ONE_STARTED);
  }

  // The first half of a meeting of all ranks but the `absent`. The second half may be in a later
  // launch, which then counts as the same call. It is true in the one thread that signals.
  WS_INLINE bool arrive(uint32 absent) const {
    await_own_writes();
    sync_block();
    if (thread_index() != 0 || !is_sound) return false;
    release_to_blocks();
    const auto before = bit_cast<Seats>(fetch_add(&signals(rank).seats, Seats::ONE_ARRIVED));
    if (before.arrived + 1 != blocks) return false;
    store_relaxed(&signals(rank).seats, 0);
    fence_ranks();
    const uint64 signal = (counts.at[1] + 1) << 16 | (blocks - before.excused);
#pragma unroll 1
    for (int peer = 0; peer < RANKS; ++peer) {
      if (absent >> peer & 1) continue;
      store_relaxed(this->entered(peer, rank), this->entry());
      store_relaxed(&signals(peer).met[rank], signal);
    }
    return true;
  }

  // The second half, which says whether this block goes on. With `masked`, a rank that is late
  // joins it and `absent`. `waited` gains nanoseconds by rank. Only a launch's first meeting can
  // excuse blocks.
  WS_INLINE bool await_arrivals(Verdict& verdict, uint32& absent, View<int32> masked,
                                View<int64> waited, bool is_first = true) {
    ++counts.at[1];
    const int peer = fresh(thread_index());
    if (peer < WARP_SIZE) {
      // Blocks could disagree on who is late, so one decides for all.
      const bool is_told = masked.data && block_index() != 0;
      const bool is_timed = waited.data && block_index() == 0;
      const uint64 started = is_timed ? nanoseconds() : 0;
      const bool is_awaited = peer < RANKS && !(absent >> peer & 1) && (!is_told || peer == rank);
      const int staying = is_awaited ? await_rank(peer, masked.data && peer != rank, is_first) : 0;
      if (is_timed && is_awaited) waited(peer) += nanoseconds() - started;
      absent |= ws::ballot(is_awaited && staying == 0);
      blocks = ws::shuffle(staying, rank);
      if (masked.data && block_index() < blocks) absent = agree_on(absent, masked, is_told);
      const bool has_failed = ws::ballot(peer < RANKS && !is_sound) != 0;
      if (peer == 0) verdict = {absent, has_failed ? 0 : blocks};
    }
    await_own_writes();
    sync_block();
    absent = verdict.absent;
    blocks = verdict.blocks;
    return block_index() < blocks;
  }

  // Every block that is still at work calls this or `finish_together`, after its last meeting.
  WS_INLINE void finish_as_grid() const {
    sync_block();
    count_call(block_index() + fresh(thread_index()) * blocks, thread_count() * blocks);
  }

  // A last meeting, for which only one warp stays. The kernel ends once all ranks have come to it.
  WS_INLINE void finish_together(uint32 absent, View<int32> masked) {
    const bool has_signalled = arrive(absent);
    const int peer = thread_index();
    if (peer >= WARP_SIZE || ws::ballot(has_signalled) == 0) return;
    ++counts.at[1];
    const bool is_awaited = peer < RANKS && peer != rank && !(absent >> peer & 1);
    if (is_awaited && await_rank(peer, masked.data, false) == 0 && is_sound) masked(peer) = 1;
    sync_warp();
    ws::pdl_launch_dependents();
    count_call(peer, WARP_SIZE);
  }

 private:
  // All blocks have the same counts, also those that this grid lacks.
  WS_INLINE void count_call(int first, int step) const {
#pragma unroll 1
    for (int block = first; block < MAX_BLOCKS; block += step)
      signals(rank).counts[block] = {counts.at[0] + 1, counts.at[1]};
  }

  // Gives the peer's blocks that stay, or zero if it is late or this block has been excused.
  WS_INLINE int await_rank(int peer, bool is_lenient, bool may_leave) {
    const uint64* met = &signals(rank).met[peer];
    uint32 stuck_since = 0;
    bool is_excused = false;
    const auto poll = [&] {
      const uint64 seen = load_relaxed(met), seats = load_relaxed(&signals(rank).seats);
      // A faster rank may be at the next meeting already.
      if (this->poll_entry(peer) < 0 && seen >> 16 >= counts.at[1]) return -1;
      if (may_leave && peer == rank) make_room(seats, static_cast<uint16>(seen), stuck_since);
      is_excused = may_leave && block_index() >= block_count() - bit_cast<Seats>(seats).excused;
      return is_excused ? -1 : peer;
    };
    if (!this->wait(poll, is_lenient) || is_excused) return 0;
    return static_cast<uint16>(load_acquire(met));
  }

  // If all blocks that have started are waiting for others, it excuses enough to free one seat.
  // That lasts for the whole call, so it first waits for whoever has the others: long if they are
  // many, and hardly at all if fewer blocks have stayed `before` too.
  WS_INLINE void make_room(uint64 word, int before, uint32& stuck_since) const {
    Seats seats = bit_cast<Seats>(word);
    const int staying = ws::min(block_count() - seats.excused, seats.started);
    if (seats.started != seats.arrived || seats.started == block_count() || staying < 2) {
      stuck_since = 0;
      return;
    }
    const uint32 now = nanoseconds();
    const int usual = before > 0 ? ws::min(before, block_count()) : block_count();
    const uint32 patience = 4 * seats.started < 3 * usual ? 20'000'000
                            : usual < block_count()       ? 20'000
                                                          : 1'000'000;
    if (stuck_since == 0) stuck_since = now;
    if (now - stuck_since < patience) return;
    stuck_since = 0;
    seats.excused = block_count() - (staying - 1);
    replace_if_equal(&signals(rank).seats, word, bit_cast<uint64>(seats));
  }

  // For the first warp: the ranks that block 0 has decided to do without.
  WS_INLINE uint32 agree_on(uint32 absent, View<int32> masked, bool is_told) {
    uint64* decision = &signals(rank).absent;
    const int peer = lane_index();
    if (!is_told) {
      if (peer < RANKS && absent >> peer & 1 && is_sound) masked(peer) = 1;
      sync_warp();
      if (peer == 0) store_release(decision, counts.at[1] << RANKS | absent);
      return absent;
    }
    const auto poll = [&] { return load_relaxed(decision) >> RANKS == counts.at[1] ? -1 : rank; };
    while (peer == 0 && !this->wait(poll, true) && is_sound) {
    }
    return ws::shuffle<uint32>(peer == 0 ? load_acquire(decision) : 0, 0) % (1 << RANKS);
  }
};
