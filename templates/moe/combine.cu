// clang-format off
/* warpsmith
format = 1
kernel = "combine"
about = "sums each token's rows by weight, in slot order, and adds the shared experts' result"

[parameters]
HIDDEN = { type = "int", min = 8, max = 1073741824, multiple_of = 8, about = "channels of a token" }
TOP_K = { type = "int", min = 1, max = 32, about = "slots of a token" }
DTYPE = { type = "dtype", one_of = ["bf16", "fp16"], default = "bf16", about = "type of the rows" }
OUT = { type = "dtype", one_of = ["bf16", "fp16", "e4m3fn", "e4m3fnuz"], default = "bf16", about = "type of the result; FP8 is divided by a given scale" }
WEIGHT = { type = "dtype", one_of = ["fp32", "bf16", "fp16"], default = "fp32", about = "type of the weights" }

[arguments]
sorted = "View<const DTYPE>"
rows = "View<const int32>"
weights = "View<const WEIGHT>"
shared = "View<const DTYPE>"
out = "View<OUT>"
out_scale = "View<const fp32>"
tokens = "int32"
sorted_rows = "int32"
factor = "fp32"
rows_are_ready = "int32"
*/
#include "include/numeric.cuh"

using Element = {{DTYPE}};
using Out = {{OUT}};
constexpr int HIDDEN = {{HIDDEN}};
constexpr int TOP_K = {{TOP_K}};
// clang-format on

constexpr int THREADS = 128;
constexpr int WIDTH = 8;
// A block takes one chunk of one token at a time.
constexpr int CHUNKS = ceil_div(HIDDEN, THREADS* WIDTH);
// Rows that a thread has in flight.
constexpr int BATCH = ws::min(TOP_K, 8);

using Vec = Vector<Element, WIDTH>;

WS_INLINE void add(float (&sums)[WIDTH], const Vec& vector, float weight) {
#pragma unroll
  for (int i = 0; i < WIDTH; ++i) sums[i] += weight * widen(vector.at[i]);
}

// clang-format off
extern "C" __global__ void __launch_bounds__(THREADS) combine({{arguments}}) {
  // clang-format on
  ws::pdl_launch_dependents();
  // A layer whose first GEMM gathers admits this kernel only once the sort has ended.
  if (rows_are_ready)
    ws::load_acquire_gpu(rows.data);
  else
    ws::pdl_wait();

  for (int64 item = block_index(); item < static_cast<int64>(tokens) * CHUNKS;
       item += block_count()) {
    const int token = item / CHUNKS;
    const int column = (item % CHUNKS * THREADS + thread_index()) * WIDTH;
    if (column >= HIDDEN) continue;

    float sums[WIDTH] = {};
#pragma unroll 1
    for (int first = 0; first < TOP_K; first += BATCH) {
      uint32 sources[BATCH];
      Vec vectors[BATCH] = {};
      float factors[BATCH];
#pragma unroll
      for (int i = 0; i < BATCH; ++i) {
        const bool exists = first + i < TOP_K;
        sources[i] = exists ? rows(token, first + i) : -1;
        factors[i] = exists && weights.data ? factor * widen(weights(token, first + i)) : factor;
      }
      ws::pdl_wait();
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        if (sources[i] < sorted_rows) vectors[i] = load<WIDTH>(sorted.row(sources[i]) + column);
      // An unused slot's weight may be NaN.
#pragma unroll
      for (int i = 0; i < BATCH; ++i)
        add(sums, vectors[i], sources[i] < sorted_rows ? factors[i] : 0.0f);
    }
    if (shared.data) add(sums, load<WIDTH>(shared.row(token) + column), 1.0f);
    if constexpr (is_fp8<Out>) {
      const float inverse = reciprocal(out_scale(0));
#pragma unroll
      for (int i = 0; i < WIDTH; ++i) sums[i] *= inverse;
    }
    store(out.row(token) + column, narrow<Out>(sums));
  }
}
