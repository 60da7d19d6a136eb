// clang-format off
/* warpsmith
format = 1
kernel = "scale_rows"
about = "the steps that some models take around their experts, each on one token's row"

[parameters]
HIDDEN = { type = "int", min = 8, max = 1073741824, multiple_of = 8, about = "columns of a row" }
DTYPE = { type = "dtype", one_of = ["bf16", "fp16"], default = "bf16", about = "type of the rows" }
STEP = { type = "choice", one_of = ["weight", "gate", "norm", "add"], default = "weight", about = "x times its entry of `vector`; times the sigmoid of `other` dot `vector`; RMSNorm; or plus `other`" }

[arguments]
x = "View<const DTYPE>"
other = "View<const DTYPE>"
vector = "View<const uint8>"
vector_type = "int32"
epsilon = "fp32"
out = "View<DTYPE>"
tokens = "int32"
*/
#include "include/stored.cuh"

enum class Step { weight, gate, norm, add };

using T = {{DTYPE}};
constexpr int HIDDEN = {{HIDDEN}};
constexpr Step STEP = Step::{{STEP}};
// clang-format on
constexpr int THREADS = 256, WARPS = THREADS / WARP_SIZE;
constexpr int WIDTH = 8;

// Of `term(value, column)` over a row, in an order that is always the same.
template <class Term>
WS_INLINE float sum_over(const T* row, Term term) {
  __shared__ float of_warps[WARPS];
  float sum = 0.0f;
  for (int column = thread_index() * WIDTH; column < HIDDEN; column += THREADS * WIDTH) {
    const Vector<T, WIDTH> values = load<WIDTH>(row + column);
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) sum += term(widen(values.at[i]), column + i);
  }
  sum = sum_across_lanes(sum);
  sync_block();
  if (lane_index() == 0) of_warps[thread_index() / WARP_SIZE] = sum;
  sync_block();
  sum = 0.0f;
#pragma unroll
  for (int warp = 0; warp < WARPS; ++warp) sum += of_warps[warp];
  return sum;
}

// A block to a token. `out` may be `x`.
// clang-format off
extern "C" __global__ void __launch_bounds__(THREADS) scale_rows({{arguments}}) {
  // clang-format on
  const auto entry = [&](int index) { return read_bias(&vector(index), vector_type); };
  ws::pdl_launch_dependents();
  ws::pdl_wait();
  for (int token = block_index(); token < tokens; token += block_count()) {
    float factor = STEP == Step::weight ? entry(token) : 1.0f;
    if constexpr (STEP == Step::gate)
      factor = sigmoid(
          sum_over(other.row(token), [&](float value, int at) { return value * entry(at); }));
    if constexpr (STEP == Step::norm) {
      const float squares = sum_over(x.row(token), [](float value, int) { return value * value; });
      factor = reciprocal(square_root(squares * (1.0f / HIDDEN) + epsilon));
    }

    for (int column = thread_index() * WIDTH; column < HIDDEN; column += THREADS * WIDTH) {
      const Vector<T, WIDTH> values = load<WIDTH>(x.row(token) + column);
      const Vector<T, WIDTH> terms =
          STEP == Step::add ? load<WIDTH>(other.row(token) + column) : Vector<T, WIDTH>{};
      float results[WIDTH];
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) {
        results[i] = widen(values.at[i]) * factor;
        if constexpr (STEP == Step::norm) results[i] *= entry(column + i);
        if constexpr (STEP == Step::add) results[i] += widen(terms.at[i]);
      }
      store(out.row(token) + column, narrow<T>(results));
    }
  }
}
