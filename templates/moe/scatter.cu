// clang-format off
/* warpsmith
format = 1
kernel = "scatter"
about = "copies each token to its rows, quantising it to FP8 if the types differ"

[parameters]
HIDDEN = { type = "int", min = 8, max = 1073741824, multiple_of = 8, about = "channels of a token" }
TOP_K = { type = "int", min = 0, max = 32, about = "rows of a token; 0 keeps it in its own row" }
DTYPE = { type = "dtype", one_of = ["bf16", "fp16", "fp32", "e4m3fn", "e4m3fnuz"], default = "bf16", about = "type of the tokens" }
OUT = { type = "dtype", one_of = ["bf16", "fp16", "e4m3fn", "e4m3fnuz"], default = "e4m3fn", about = "type of the rows" }
SCALE = { type = "dtype", one_of = ["fp32", "bf16", "fp16", "uint8", "int32"], default = "fp32", about = "type of the scales of FP8 tokens; uint8 is e8m0, and int32 packs four of those" }

[arguments]
x = "View<const DTYPE>"
x_scales = "View<const SCALE>"
rows = "View<const int32>"
out = "View<OUT>"
out_scales = "View<fp32>"
tokens = "int32"
out_rows = "int32"
scale_is_given = "int32"
*/
#include "include/stored.cuh"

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
constexpr int COPIES = greater(TOP_K, 1);

// All lanes take part, with zeros past the end of the row.
template <class T>
WS_INLINE Vector<Out, WIDTH> quantize(const Vector<T, WIDTH>& piece, float& scale, bool is_given) {
  float values[WIDTH], largest = 0.0f;
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) {
    values[i] = widen(piece.at[i]);
    largest = max_of(largest, magnitude(values[i]));
  }
  if (!is_given) scale = fp8_scale(max_across_lanes<1, SCALE_BLOCK / WIDTH>(largest));
  const float inverse = reciprocal(scale);
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) values[i] *= inverse;
  return narrow<Out>(values);
}

// Tokens that already have the rows' type keep their values and their scale.
WS_INLINE Vector<Out, WIDTH> quantize(const Vector<Out, WIDTH>& piece, float&, bool) {
  return piece;
}

// clang-format off
extern "C" __global__ void __launch_bounds__(THREADS) scatter({{arguments}}) {
  // clang-format on
  admit_next_kernel();
  await_previous_kernel();

  for (int64 item = block_index(); item < static_cast<int64>(tokens) * CHUNKS;
       item += block_count()) {
    const int token = item / CHUNKS;
    const int column = (item % CHUNKS * THREADS + thread_index()) * WIDTH;
    const bool is_inside = column < HIDDEN;

    uint32 targets[COPIES];
#pragma unroll
    for (int i = 0; i < COPIES; ++i) targets[i] = TOP_K == 0 ? token : rows(token, i);
    Vector<In, WIDTH> piece = {};
    float scale = is_fp8<Out> && scale_is_given ? out_scales(0) : 0.0f;
    if (is_inside) {
      piece = load<WIDTH>(x.row(token) + column);
      if constexpr (is_fp8<In>) scale = scale_at(x_scales, 0, token, column / SCALE_BLOCK);
    }
    const Vector<Out, WIDTH> result = quantize(piece, scale, scale_is_given);

#pragma unroll
    for (int i = 0; i < COPIES; ++i) {
      // An unused slot's -1 fails this test too.
      if (!is_inside || targets[i] >= out_rows) continue;
      store(out.row(targets[i]) + column, result);
      if (is_fp8<Out> && !scale_is_given && column % SCALE_BLOCK == 0)
        out_scales(targets[i], column / SCALE_BLOCK) = scale;
    }
  }
}
