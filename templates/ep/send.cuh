// The first half of a dispatch: giving each slot its place, and leaving the tokens to be fetched.
#pragma once
#include "ep/exchange.cuh"

// The experts that slots name. -1 is an unused slot, and any other negative number a bad id.
struct Choices {
  View<const int32> ids;
  bool are_wide;
  View<const int32> map;
  int known_ids;

  // Those at `id_of(i)`. Each step is taken for all of them, so that their loads travel together.
  template <int COUNT, class IdOf>
  WS_INLINE void read(int* experts, IdOf id_of) const {
    if (are_wide) {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) {
        const int64 id = *reinterpret_cast<const int64*>(id_of(i));
        experts[i] = id == static_cast<int>(id) ? id : -2;
      }
    } else {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) experts[i] = *id_of(i);
    }
#pragma unroll
    for (int i = 0; i < COUNT; ++i) experts[i] = experts[i] < known_ids ? experts[i] : -2;
    if (map.data) {
#pragma unroll
      for (int i = 0; i < COUNT; ++i) experts[i] = experts[i] >= 0 ? map(experts[i]) : experts[i];
    }
#pragma unroll
    for (int i = 0; i < COUNT; ++i) experts[i] = experts[i] < EXPERTS ? experts[i] : -2;
  }
};

// Adds the rows of the first `tokens` to `lengths`. An expert that a token repeats gets one.
WS_INLINE void count_rows(const Choices& choices, int tokens, int* lengths) {
  // The loads of a long list would not fit the registers all at once.
  constexpr int BATCH = ws::min(8, TOP_K);
#pragma unroll 1
  for (int token = thread_index(); token < tokens; token += thread_count()) {
    int experts[ceil_div(TOP_K, BATCH) * BATCH];
#pragma unroll
    for (int first = 0; first < TOP_K; first += BATCH) {
      const auto id_of = [&](int i) { return &choices.ids(token, ws::min(first + i, TOP_K - 1)); };
      choices.read<BATCH>(experts + first, id_of);
#pragma unroll
      for (int slot = first; slot < ws::min(first + BATCH, TOP_K); ++slot) {
        bool is_new = experts[slot] >= 0;
#pragma unroll
        for (int before = 0; before < slot; ++before) is_new &= experts[before] != experts[slot];
        if (is_new) ws::atomic_increment_shared(&lengths[experts[slot]]);
      }
    }
  }
}

// One warp goes on from there, with a lane for each slot. It calls `publish(token, slot, expert,
// slot_info)` with what the expert's owners must know.
template <class Publish>
WS_INLINE void place_slots(const Choices& choices, int first, int end, int* lengths,
                           View<int32> places, View<int32> invalid_ids, Publish publish) {
  constexpr int AHEAD = 4;
  const int slot = lane_index();
#pragma unroll 1
  for (; first < end; first += AHEAD) {
    int experts[AHEAD];
    choices.read<AHEAD>(experts, [&](int i) {
      return &choices.ids(ws::min(first + i, end - 1), ws::min(slot, TOP_K - 1));
    });
#pragma unroll
    for (int i = 0; i < AHEAD; ++i) {
      const int token = first + i, expert = slot < TOP_K && token < end ? experts[i] : -1;
      bool is_new = expert >= 0;
#pragma unroll
      for (int earlier = 0; earlier < TOP_K - 1; ++earlier)
        is_new &= ws::shuffle(expert, earlier) != expert || earlier >= slot;
      const int place = expert >= 0 ? place_of(expert, lengths[expert]) : -1;
      sync_warp();
      if (is_new) ++lengths[expert];
      sync_warp();
      if (slot >= TOP_K || token >= end) continue;
      if (expert < -1 && invalid_ids.data) ws::atomic_increment(invalid_ids.data);
      places(token, slot) = place;
      publish(token, slot, expert, is_new ? place : repeat_of(expert));
    }
  }
}

// A block places the slots of a range of tokens, while all its warps but the first do `meanwhile`.
// It counts those before for itself, which costs less than a wait between blocks. The last block's
// `lengths` are then those of all runs, followed by the number of tokens.
template <class Publish, class Meanwhile>
WS_INLINE void place_share(const Choices& choices, int tokens, int* lengths, View<int32> places,
                           View<int32> invalid_ids, Publish publish, Meanwhile meanwhile) {
  const int share = ceil_div(tokens, block_count()), first = ws::min(block_index() * share, tokens);
#pragma unroll 1
  for (int i = thread_index(); i <= EXPERTS; i += thread_count())
    lengths[i] = i < EXPERTS ? 0 : tokens;
  sync_block();
  count_rows(choices, first, lengths);
  sync_block();
  if (thread_index() < WARP_SIZE)
    place_slots(choices, first, ws::min(first + share, tokens), lengths, places, invalid_ids,
                publish);
  else
    meanwhile();
  sync_block();
}

// How tokens become messages.
enum Cast { COPY, EXACT_SCALES, POWERS_OF_TWO, GIVEN_SCALE };

// By DeepEP's rule, so that the bits are the same as there. All lanes take part.
WS_INLINE Vector<NativeFp8, 16> to_fp8(const Vector<Element, 16>& vector, Cast cast, float& scale) {
  constexpr float LARGEST = FP8_MAX<NativeFp8>;
  float values[16], largest = 1e-4f;
#pragma unroll
  for (int i = 0; i < 16; ++i) {
    values[i] = widen(vector.at[i]);
    largest = max_of(largest, magnitude(values[i]));
  }
  largest = max_across_lanes<1, SCALE_BLOCK / 16>(largest);
  if (cast != GIVEN_SCALE) scale = largest * (1.0f / LARGEST);
  if (cast == POWERS_OF_TWO)
    scale = bit_cast<float>((bit_cast<uint32>(scale) + 0x7fffff) & 0x7f800000);
  const float factor =
      (cast == EXACT_SCALES ? LARGEST : 1.0f) / (cast == EXACT_SCALES ? largest : scale);
#pragma unroll
  for (int i = 0; i < 16; ++i) values[i] *= factor;
  return narrow<NativeFp8>(values);
}

// For all warps of the grid but each block's first. `vectors` is the size of a message's values.
WS_INLINE void write_messages(View<const uint8> x, View<const fp32> scales, Cast cast, int tokens,
                              int vectors, uint8* messages, int message_bytes) {
  const int first = warp_number() - block_count(), warps = warp_count() - block_count();
  const auto message_of = [&](int64 token) { return messages + token * message_bytes; };
  const auto scales_in = [](uint8* message) { return reinterpret_cast<float*>(message + HIDDEN); };
  if (cast == COPY) {
    const int chunks = ceil_div(vectors, CHUNK);
#pragma unroll 1
    for (int item = first; item < tokens * chunks; item += warps) {
      const int token = item / chunks, chunk = item % chunks;
      uint8* message = message_of(token);
      // Each chunk brings its own scales, in the same trip to memory.
      constexpr int PER_CHUNK = CHUNK * sizeof(Vec) / SCALE_BLOCK;
      const int block = chunk * PER_CHUNK + lane_index();
      const bool has_scale = scales.data && lane_index() < PER_CHUNK && block < SCALES;
      const float scale = has_scale ? scales(token, block) : 0.0f;
      Chunk(x.row(token), chunk, vectors).write_to(message);
      if (has_scale) scales_in(message)[block] = scale;
    }
    return;
  }

  constexpr int AT_ONCE = 2, STEP = 16 * WARP_SIZE, CHUNKS = ceil_div(HIDDEN, AT_ONCE * STEP);
#pragma unroll 1
  for (uint32 item = first; item < tokens * CHUNKS; item += warps) {
    const int token = item / CHUNKS, start = item % CHUNKS * AT_ONCE * STEP + 16 * lane_index();
    uint8* message = message_of(token);
    Vector<Element, 16> held[AT_ONCE] = {};
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i)
      if (start + i * STEP < HIDDEN)
        held[i] = load<16>(reinterpret_cast<const Element*>(x.row(token)) + start + i * STEP);
#pragma unroll
    for (int i = 0; i < AT_ONCE; ++i) {
      const int column = start + i * STEP;
      float scale = cast == GIVEN_SCALE ? scales(0) : 0.0f;
      const Vector<NativeFp8, 16> values = to_fp8(held[i], static_cast<Cast>(fresh(cast)), scale);
      if (column >= HIDDEN) continue;
      store(reinterpret_cast<NativeFp8*>(message) + column, values);
      if (column % SCALE_BLOCK == 0) scales_in(message)[column / SCALE_BLOCK] = scale;
    }
  }
}
