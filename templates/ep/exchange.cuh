// What dispatch and combine agree on.
//
// Rows are fetched, not sent: a rank leaves them in its own memory and tells the others where. So
// they need no room for each sender, and go from the link straight to their final place.
#pragma once
#include "ep/chunk.cuh"
#include "include/meeting.cuh"

// clang-format off
using Element = {{DTYPE}};
constexpr int RANKS = {{RANKS}};
constexpr int TP = {{TP}};
constexpr int EXPERTS = {{EXPERTS}};
constexpr int TOP_K = {{TOP_K}};
constexpr int HIDDEN = {{HIDDEN}};
// clang-format on

static_assert(RANKS % TP == 0 && EXPERTS % (RANKS / TP) == 0, "ranks must share out the experts");
constexpr int LOCAL_EXPERTS = EXPERTS / (RANKS / TP);

// The fused layer has a block on each multiprocessor.
constexpr int MAX_EXCHANGE_BLOCKS = 320;

// Bits of the argument `halves`.
enum Half { SEND = 1, RECEIVE = 2 };

// A run is the rows that one rank sends to one expert, in the order of its tokens. A slot's place
// is its expert above its position in that run, or negative if it has none.
constexpr int POSITION_BITS = 20;
WS_INLINE int place_of(int expert, int position) { return expert << POSITION_BITS | position; }
WS_INLINE int expert_at(int place) { return place >> POSITION_BITS; }
WS_INLINE int position_at(int place) { return place & ((1 << POSITION_BITS) - 1); }

// A slot that repeats an expert of its token gets no row. The owner sees this code in place of a
// place, and applying the function again gives the expert.
WS_INLINE int repeat_of(int expert) { return -2 - expert; }

// The first slot of the warp's token that has this lane's place. It has the row for them all.
WS_INLINE int first_slot_with(int place) {
  int first = 0;
#pragma unroll
  for (int slot = TOP_K - 1; slot >= 0; --slot)
    if (ws::shuffle(place, slot) == place) first = slot;
  return first;
}

// In the fused layer results are sent back, to a row of the origin rank's area for each slot and
// shard.
WS_INLINE int origin_row(int token, int slot, int shard) {
  return (token * TOP_K + slot) * TP + shard;
}

// A run as DeepEP gives it: its first row above its length.
WS_INLINE int64 run_of(int first, int length) {
  return static_cast<int64>(first) << 32 | static_cast<uint32>(length);
}
WS_INLINE int first_of(int64 run) { return run >> 32; }
WS_INLINE int length_of(int64 run) { return static_cast<int>(run); }

// Of the grid's first so many `blocks`.
WS_INLINE int warp_count(int blocks = block_count()) { return blocks * thread_count() / WARP_SIZE; }
// Neighbours are in different blocks, so that a few items still reach many multiprocessors.
// The shuffle shows the compiler that all lanes agree, which spares registers and code.
WS_INLINE int warp_number(int blocks = block_count()) {
  return ws::shuffle(thread_index() / WARP_SIZE, 0) * blocks + block_index();
}

// For a whole warp. None of the `counts` is negative.
template <int COUNT>
WS_INLINE int greatest_of(const int* counts) {
  int most = lane_index() < COUNT ? counts[lane_index()] : 0;
#pragma unroll
  for (int first = WARP_SIZE; first < COUNT; first += WARP_SIZE)
    most = ws::max(most, counts[ws::min(first + lane_index(), COUNT - 1)]);
  return warp_max(most);
}

// A token as it waits to be fetched: its values, and if they are FP8 then its scales.
constexpr int SCALES = ceil_div(HIDDEN, SCALE_BLOCK);
constexpr int PLAIN_MESSAGE_BYTES = HIDDEN * sizeof(Element);
constexpr int FP8_MESSAGE_BYTES =
    ws::min(PLAIN_MESSAGE_BYTES, ceil_div(HIDDEN + 4 * SCALES, 128) * 128);

// For values of so many `vectors`.
WS_INLINE int message_bytes_of(int vectors) {
  return vectors == HIDDEN / 16 ? FP8_MESSAGE_BYTES : PLAIN_MESSAGE_BYTES;
}
