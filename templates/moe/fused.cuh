// What one block of the fused layer does. The template has put the GEMMs in `first` and
// `second`.
//
// There are two meetings of the ranks: when all have published what they send, and when all
// results are back on their tokens' ranks. In between, the experts go through each stage in waves,
// and a tile waits only for its own wave.
#pragma once
#include "gemm/hooks.cuh"
#include "include/meeting.cuh"

namespace dispatch {
#include "dispatch/ep/dispatch.cuh"
}
namespace combine {
#include "combine/ep/combine.cuh"
}

using dispatch::LOCAL_EXPERTS;
constexpr int WAVES = ws::min(4, LOCAL_EXPERTS);
WS_INLINE int wave_of(int expert) { return expert * WAVES / LOCAL_EXPERTS; }
WS_INLINE int first_expert_of(int wave) { return ceil_div(wave * LOCAL_EXPERTS, WAVES); }

// Lane w gets the first GEMM's tiles up to the end of wave w.
WS_INLINE int tiles_through_wave(const int* ends) {
  int tiles = 0;
#pragma unroll 1
  for (int window = 0; window < LOCAL_EXPERTS; window += WARP_SIZE) {
    const int expert = window + lane_index();
    const int rows =
        expert < LOCAL_EXPERTS ? ends[expert] - (expert > 0 ? ends[expert - 1] : 0) : 0;
    const int last = ws::min(first_expert_of(lane_index() + 1) - window, WARP_SIZE) - 1;
    tiles +=
        ws::shuffle(ws::inclusive_scan(first::TileScheduler::tiles_of(rows)), last) * (last >= 0);
  }
  return tiles;
}

// The waves that the whole grid fetches before it multiplies. Spare warps are few and slow, so they
// need two rounds of tiles as a head start.
WS_INLINE int waves_to_fetch_at_once(const dispatch::Fetcher& fetcher, int blocks) {
  // Such an exchange may keep its messages where the results will go.
  if constexpr (dispatch::RANKS == 1 && dispatch::TOP_K <= 2) return WAVES;
  if (first::SPARE_WARPS == 0 || fetcher.is_little(blocks)) return WAVES;
  const int tiles = tiles_through_wave(fetcher.layout.experts + 1);
  return ws::min(ws::popcount(ws::ballot(tiles < 2 * blocks)) + 1, WAVES);
}

// Counts who has finished each wave of one stage. Nobody passes a wave before the earlier ones.
struct Waves {
  // Each counter has a cache line.
  static constexpr int PITCH = 32;

  int* counters;
  const Symmetric& scratch;
  int rank;

  WS_INLINE int blocks() const {
    return dispatch::ExchangeCall::blocks_after_meeting(scratch, rank);
  }

  WS_INLINE void pass(int wave) const { ws::atomic_increment_release(counters + wave * PITCH); }

  // A block of a group that has failed may never come. The results then do not count.
  WS_INLINE void await(int wave, int count) const {
    for (uint32 polls = 1; ws::poll_counter(counters + wave * PITCH) < count; ++polls)
      if (polls % 64 == 0 && dispatch::ExchangeCall::has_failed(scratch, rank)) break;
    ws::acquire_polled();
    sync_warp();
  }
};

// The first GEMM waits for the tokens, and its spare warps fetch those of the later waves.
struct FirstHooks : NoHooks {
  static constexpr bool IS_PART = true, IS_LAST = false;
  static constexpr int SPARE_REGISTERS = 16;

  const dispatch::Fetcher& fetcher;
  Waves fetched, multiplied;
  // The tokens of the waves before this one all come with wave 0.
  int first_late_wave;
  int waves_fetched = 0, waves_passed = 0;

  WS_INLINE int blocks() const { return fetched.blocks(); }

  WS_INLINE int wave_bringing(int expert) const {
    return wave_of(expert) < first_late_wave ? 0 : wave_of(expert);
  }
  WS_INLINE bool may_lack_rows(int expert) const { return wave_bringing(expert) >= waves_fetched; }

  WS_INLINE void await_wave(int wave) const {
    fetched.await(wave, blocks() * (wave == 0 ? 1 : first::SPARE_WARPS));
  }

  WS_INLINE void await_rows(int expert) {
    await_wave(wave_bringing(expert));
    waves_fetched = wave_bringing(expert) + 1;
  }

  WS_INLINE void use_spare_warp(int index) const {
#pragma unroll 1
    for (int wave = first_late_wave; wave < WAVES; ++wave) {
      await_wave(wave == first_late_wave ? 0 : wave - 1);
      fetcher.fetch_between(first_expert_of(wave), first_expert_of(wave + 1),
                            index * blocks() + block_index(), first::SPARE_WARPS * blocks(), 1);
      sync_warp();
      if (lane_index() == 0) fetched.pass(wave);
    }
  }

  // Tiles are dealt in the order of their experts, so this block is done with the earlier waves.
  template <class Settle>
  WS_INLINE void begin_tile(const first::Tile& tile, Settle settle) {
    if (wave_of(tile.group) <= waves_passed) return;
    settle();
    pass_waves_before(wave_of(tile.group));
  }

  WS_INLINE void end_tiles() { pass_waves_before(WAVES); }

  WS_INLINE void pass_waves_before(int end) {
    if (thread_index() >= waves_passed && thread_index() < end) multiplied.pass(thread_index());
    sync_warp();
    waves_passed = end;
  }
};

// The second GEMM waits for the first, and sends each row to the rank of its token.
struct SecondHooks : NoHooks {
  static constexpr bool IS_PART = true, IS_FIRST = false, SCATTERS = true;

  Waves multiplied;
  const int* origins;
  const Symmetric& area;
  uint32 area_rows;
  int waves_multiplied = 0;

  WS_INLINE int blocks() const { return multiplied.blocks(); }

  WS_INLINE bool may_lack_rows(int expert) const { return wave_of(expert) >= waves_multiplied; }

  WS_INLINE void await_rows(int expert) {
    multiplied.await(wave_of(expert), blocks());
    waves_multiplied = wave_of(expert) + 1;
  }

  template <class Settle>
  WS_INLINE void begin_tile(const second::Tile& tile, Settle) const {
    prefetch(origins + tile.first_row + ws::clamp(tile.rows - 1, 0, 8 * lane_index()));
  }

  // In a group that has failed, `origins` may hold anything.
  WS_INLINE second::Out* address_of(int row) const {
    const uint32 origin = origins[row];
    const bool exists = origin % MAX_RANKS < dispatch::RANKS && origin / MAX_RANKS < area_rows;
    return exists ? combine::row_of(area, origin % MAX_RANKS, origin / MAX_RANKS) : nullptr;
  }
};

// clang-format off
constexpr int SHARED_BYTES = {{SHARED_BYTES}};
// clang-format on
// Spare warps need the dispatch's shared memory during the first GEMM, so it comes after that
// one's.
constexpr int STORAGE_AT = first::SPARE_WARPS > 0 ? first::SHARED_BYTES : 0;

static_assert(first::THREADS == second::THREADS, "both products need the same block");
static_assert(STORAGE_AT + sizeof(dispatch::SharedStorage) <= SHARED_BYTES &&
                  first::SHARED_BYTES <= SHARED_BYTES && second::SHARED_BYTES <= SHARED_BYTES,
              "SHARED_BYTES is too small for the parts");

// clang-format off
WS_INLINE void run_layer(uint8* memory, {{references}}) {
  // clang-format on
  const Waves fetched = {progress.data, dispatch_scratch, dispatch_rank};
  const Waves multiplied = {progress.data + WAVES * Waves::PITCH, dispatch_scratch, dispatch_rank};
  // The first meeting makes these zeros known.
  ws::pdl_wait();
  if (block_index() == 0 && thread_index() < 2 * WAVES)
    progress.data[thread_index() * Waves::PITCH] = 0;

  const auto run_first = [&](const dispatch::Fetcher& fetcher) {
    const int blocks = fetcher.staging.call.blocks;
    FirstHooks hooks = {NoHooks(), fetcher, fetched, multiplied,
                        waves_to_fetch_at_once(fetcher, blocks)};
    fetcher.fetch(first_expert_of(hooks.first_late_wave), blocks);
    await_own_writes();
    sync_block();
    // A warp with little to do in the GEMM waits for the block's writes to land.
    if (thread_index() == first::THREADS - 1) fetched.pass(0);
    sync_warp();
    // clang-format off
    first::run_gemm(memory, hooks, {{first.names}});
    // clang-format on
  };
  SecondHooks hooks = {NoHooks(), multiplied, dispatch_origins.data, combine_area,
                       static_cast<uint32>(combine_area_rows)};
  auto& storage = *reinterpret_cast<dispatch::SharedStorage*>(memory + STORAGE_AT);
  {
    // These constants shadow the arguments of the same names, which never vary in the fused layer.
    // That spares registers and time to compile.
    constexpr int dispatch_halves = dispatch::SEND | dispatch::RECEIVE,
                  combine_halves = dispatch_halves;
    constexpr int dispatch_has_gaps = false, dispatch_vectors = dispatch::HIDDEN / 16;
    const View<int32> dispatch_masked = {}, dispatch_packed_scales = {}, dispatch_sources = {},
                      dispatch_received = {}, combine_masked = {};
    const View<int64> dispatch_waited = {}, combine_waited = {};
    // clang-format off
    if (!dispatch::run_dispatch<true>(storage, run_first, {{dispatch.names}})) return;
    second::run_gemm(memory, hooks, {{second.names}});
    combine::run_combine<true>(storage.verdict, {{combine.names}});
    // clang-format on
  }
}
