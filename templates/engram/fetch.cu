// clang-format off
/* warpsmith
format = 1
kernel = "engram_fetch_impl"
about = "gathers rows of a table that is sharded over the ranks; profilers know it by DeepEP's name"

[parameters]
ROW_BYTES = { type = "int", min = 4, max = 1048576, multiple_of = 4, about = "size of a row" }

[arguments]
table = "Symmetric"
shard_rows = "int32"
all_rows = "int32"
indices = "View<const int32>"
indices_are_wide = "int32"
invalid = "View<int32>"
out = "View<uint8>"
count = "int32"
per_token = "int32"
scales = "View<const int32>"
out_scales = "View<int32>"
scale_words = "int32"
*/
#include "include/numeric.cuh"

constexpr int ROW_BYTES = {{ROW_BYTES}};
// clang-format on

constexpr int WORDS = power_of_two_factor(ROW_BYTES, 16) / 4;
using Piece = Vector<uint32, WORDS>;
constexpr int PIECES = ROW_BYTES / sizeof(Piece);
constexpr int THREADS = 256;
// Pieces that a thread has in flight.
constexpr int BATCH = 4;

// clang-format off
extern "C" __global__ void __launch_bounds__(THREADS) engram_fetch_impl({{arguments}}) {
  // clang-format on
  admit_next_kernel();
  await_previous_kernel();
  // Without indices it copies the first rows.
  const auto index_of = [&](int entry) -> uint32 {
    return indices.data ? read_index(&indices(entry), indices_are_wide) : entry;
  };

  const uint32 pieces = count * PIECES;
  for (uint32 first = block_index() * BATCH * THREADS + thread_index(); first < pieces;
       first += block_count() * BATCH * THREADS) {
    uint32 rows[BATCH];
    Piece held[BATCH] = {};
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      rows[i] = first + i * THREADS < pieces ? index_of((first + i * THREADS) / PIECES) : ~0u;
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      if (rows[i] >= all_rows) continue;
      const uint8* row = table.at[rows[i] / shard_rows] + rows[i] % shard_rows * table.pitch;
      held[i] = load<WORDS>(reinterpret_cast<const uint32*>(row) +
                            (first + i * THREADS) % PIECES * WORDS);
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const uint32 piece = first + i * THREADS;
      if (piece >= pieces) continue;
      store(reinterpret_cast<Piece*>(out.data)[piece].at, held[i]);
      if (rows[i] >= all_rows && piece % PIECES == 0 && invalid.data) count_one(invalid.data);
    }
  }

  for (int i = block_index() * THREADS + thread_index(); i < count * scale_words;
       i += block_count() * THREADS) {
    const int entry = i / scale_words, word = i % scale_words;
    const uint32 row = index_of(entry);
    out_scales(entry / per_token, entry % per_token * scale_words + word) =
        row < all_rows ? scales(row, word) : 0;
  }
}
