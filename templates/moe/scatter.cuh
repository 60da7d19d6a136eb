// Moves one token to its rows, and quantises it on the way.
#pragma once
#include "include/stored.cuh"

// clang-format off
using Scale = {{SCALE}};
using In = {{DTYPE}};
using Out = {{OUT}};
constexpr int HIDDEN = {{HIDDEN}};
constexpr int TOP_K = {{TOP_K}};
// clang-format on

static_assert(is_same<In, Out> || is_fp8<Out>, "the only conversion is to FP8");

constexpr int THREADS = 128;
// A thread stores 16 bytes, unless rows end in half of that.
constexpr int WIDTH = is_fp8<Out> && HIDDEN % 16 == 0 ? 16 : 8;
// A block takes one chunk of one token at a time.
constexpr int CHUNKS = ceil_div(HIDDEN, THREADS* WIDTH);
constexpr int COPIES = ws::max(TOP_K, 1);

// All lanes take part, with zeros past the end of the row.
template <class T>
WS_INLINE Vector<Out, WIDTH> quantize(const Vector<T, WIDTH>& vector, float& scale, bool is_given) {
  float values[WIDTH], largest = 0.0f;
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) {
    values[i] = widen(vector.at[i]);
    largest = max_of(largest, magnitude(values[i]));
  }
  if (!is_given) scale = fp8_scale(max_across_lanes<1, SCALE_BLOCK / WIDTH>(largest));
  const float inverse = reciprocal(scale);
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) values[i] *= inverse;
  return narrow<Out>(values);
}

// Tokens that already have the rows' type keep their values and their scale.
WS_INLINE Vector<Out, WIDTH> quantize(const Vector<Out, WIDTH>& vector, float&, bool) {
  return vector;
}

// A thread's part of the chunk that its block has taken, in the rows' type.
struct TokenVector {
  int token, column;
  float scale;
  Vector<Out, WIDTH> values;

  // `given_scale` is null unless the rows have one scale, which is then read.
  WS_INLINE TokenVector(int64 item, const View<const In>& x, const View<const Scale>& x_scales,
                        const float* given_scale)
      : token(item / CHUNKS),
        column((item % CHUNKS * THREADS + thread_index() % THREADS) * WIDTH),
        scale(is_fp8<Out> && given_scale ? *given_scale : 0.0f) {
    Vector<In, WIDTH> vector = {};
    if (column < HIDDEN) {
      vector = load<WIDTH>(x.row(token) + column);
      if constexpr (is_fp8<In>) scale = scale_at(x_scales, 0, token, column / SCALE_BLOCK);
    }
    values = quantize(vector, scale, given_scale != nullptr);
  }

  // An unused slot's -1 lies outside the rows too.
  WS_INLINE void write(uint32 row, const View<Out>& out, uint32 out_rows,
                       const View<fp32>& out_scales, bool scale_is_given) const {
    if (column >= HIDDEN || row >= out_rows) return;
    store(out.row(row) + column, values);
    if (is_fp8<Out> && !scale_is_given && column % SCALE_BLOCK == 0)
      out_scales(row, column / SCALE_BLOCK) = scale;
  }
};
