// Adds up the messages that come back for a token: each a row, and then a weight for each slot.
#pragma once
#include "ep/throughput/rounds.cuh"

// clang-format off
using Element = {{DTYPE}};
// clang-format on
constexpr int WIDTH = sizeof(Vec) / sizeof(Element);

WS_INLINE void add(float (&sums)[WIDTH], const Vec& vector) {
  const auto terms = bit_cast<Vector<Element, WIDTH>>(vector);
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) sums[i] += widen(terms.at[i]);
}

// So many, `pitch` bytes apart. Each 32 in turn are there where `present` has a bit.
struct Messages {
  const uint8* first;
  int64 pitch;
  int count;
  uint32 present;
  // If given, the row of this one is read here.
  int kept = -1;
  const Element* kept_row = nullptr;

  WS_INLINE bool has(int index) const { return index < count && present >> index % 32 & 1; }
  WS_INLINE const Vec* at(int index) const {
    return reinterpret_cast<const Vec*>(first + index * pitch);
  }

  // Once a warp has read its part of them. That spares writing them to memory.
  WS_INLINE void discard(int part, int vectors) const {
    constexpr int LINE = 128 / sizeof(Vec), LINES = WARP_SIZE / LINE;
    const int vector = part * WARP_SIZE + lane_index() % LINES * LINE;
    sync_warp();
#pragma unroll 1
    for (int index = lane_index() / LINES; index < count; index += LINE)
      if (has(index) && index != kept && vector + LINE <= vectors) discard_line(at(index) + vector);
  }

  WS_INLINE const Vec* row(int index) const {
    return index == kept ? reinterpret_cast<const Vec*>(kept_row) : at(index);
  }
};

struct Sums {
  const View<Element>& out;
  const View<fp32>& weights;
  const View<const Element>&first_bias, &second_bias;
  const int vectors, top_k;

  WS_INLINE int parts() const { return ceil_div(vectors, WARP_SIZE); }

  // A warp's part of a token, with so many loads in flight.
  template <int BATCH>
  WS_INLINE void write(int origin, int token, int part, const Messages& messages) const {
    const int slot = lane_index(), vector = part * WARP_SIZE + slot;
    if (weights.data && part == 0 && slot < top_k) {
      float sum = 0.0f;
#pragma unroll 1
      for (int i = 0; i < messages.count; ++i)
        if (messages.has(i)) sum += reinterpret_cast<const float*>(messages.at(i) + vectors)[slot];
      weights(origin, token, slot) = sum;
    }
    if (vector >= vectors) return;
    float sums[WIDTH] = {};
    if (first_bias.data) add(sums, reinterpret_cast<const Vec*>(first_bias.row(token))[vector]);
    if (second_bias.data) add(sums, reinterpret_cast<const Vec*>(second_bias.row(token))[vector]);
#pragma unroll 1
    for (int first = 0; first < messages.count; first += 32) {
      uint32 left = messages.present & ~0u >> ws::max(first + 32 - messages.count, 0);
      while (left != 0) {
        Vec terms[BATCH] = {};
#pragma unroll
        for (int i = 0; i < BATCH; ++i, left &= left - 1)
          if (left != 0) terms[i] = messages.row(first + first_lane_of(left))[vector];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) add(sums, terms[i]);
      }
    }
    store(out.row(origin, token) + vector * WIDTH, narrow<Element>(sums));
  }
};
