// Every key of format 1 and the stable names of the tile headers. Later releases must compile it.
// clang-format off
/* warpsmith
format = 1
kernel = "stored"
about = "nothing of use"
targets = ["sm_90a", "sm_100a", "gfx942", "gfx950"]
threads = "THREADS"
shared_bytes = 16

[parameters]
T = { type = "dtype", one_of = ["bf16", "fp16"], default = "bf16", about = "of a and b" }
N = { type = "int", min = 16, max = 64, multiple_of = 16 }
THREADS = { type = "int", default = 128 }
NEGATED = { type = "bool", default = false }
JOIN = { type = "choice", one_of = ["sum", "max", "min"], default = "sum" }

[arguments]
a = "Tensor<const T>"
b = "Tensor<const T>"
out = "Tensor<fp32>"
notes = "View<int32>"
count = "int32"
first = "int64"
slope = "fp32"

[autotune]
key = ["a", "count"]
configurations = [{ N = 32 }, { N = 64 }]
*/
#include "include/tile_product.cuh"

constexpr int N = {{N}};
constexpr int STEPS[] = { {{#each (range 2)}} {{add this (mul 2 (div (sub @root.N 8) 8))}}, {{/each}} };
static_assert({{threads}} == tile::THREADS && {{aligned_bytes}} >= 0, "{{vendor}} {{target}}");

WS_INLINE float curve(float x) {
  return max_of(sigmoid(x), square_root(magnitude(logarithm(reciprocal(exponential(x))))));
}

WS_KERNEL stored({{arguments}}) {
  const auto sums = tile::product<N, N, 32>(a.batch(0), block_index(1), b, first);
  const auto others = tile::load_like(sums, b, 0, 0, -tile::infinity());
  const auto place = tile::rows(sums) - tile::columns(sums);
  const auto result = tile::map([](float x, int i) { return curve(x + i); }, sums * others, place);
  tile::store(out, 0, 0, result / slope);

  const auto row = tile::load<1024>(a.row(count), 0, 0.0f) + tile::filled<1024>(slope);
  const float joined = tile::{{JOIN}}(row) + tile::reduce(max_of, row, 0.0f);
  tile::store(out, first, row * ({{NEGATED}} ? -joined : joined));
  // clang-format on
  sync_block();
  notes(thread_index()) = a.batches() + a.rows() + a.columns() + block_count() + STEPS[1] +
                          lane_index() % WARP_SIZE + tile::convert<int32>(a(0, 0));
}
