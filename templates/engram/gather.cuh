// A grid's walk over the rows of a fetch, and over their scales.
#pragma once
#include "include/numeric.cuh"

// clang-format off
constexpr int ROW_BYTES = {{ROW_BYTES}};
// clang-format on

constexpr int WORDS = power_of_two_factor(ROW_BYTES, 16) / 4;
using Vec = Vector<uint32, WORDS>;
constexpr int VECTORS = ROW_BYTES / sizeof(Vec);
constexpr int THREADS = 256;

WS_INLINE const uint8* row_in(const Symmetric& table, int shard_rows, uint32 row) {
  return table.at[row / shard_rows] + row % shard_rows * table.pitch;
}

// Reads row `index_of(entry)` at `start_of(row, entry)` for each entry, and calls `put(index,
// vector, exists)` with the vectors of them all. A row that is not under `all_rows` is zeros.
template <class IndexOf, class StartOf, class Put>
WS_INLINE void gather(int entries, uint32 all_rows, IndexOf index_of, StartOf start_of, Put put) {
  // Vectors that a thread has in flight.
  constexpr int BATCH = 4;
  const uint32 vectors = entries * VECTORS;
  for (uint32 first = block_index() * BATCH * THREADS + thread_index(); first < vectors;
       first += block_count() * BATCH * THREADS) {
    uint32 rows[BATCH];
    Vec held[BATCH] = {};
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      rows[i] = first + i * THREADS < vectors ? index_of((first + i * THREADS) / VECTORS) : ~0u;
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      if (rows[i] >= all_rows) continue;
      const uint8* row = start_of(rows[i], (first + i * THREADS) / VECTORS);
      held[i] = load<WORDS>(reinterpret_cast<const uint32*>(row) +
                            (first + i * THREADS) % VECTORS * WORDS);
    }
#pragma unroll
    for (int i = 0; i < BATCH; ++i) {
      const uint32 index = first + i * THREADS;
      if (index >= vectors) continue;
      put(index, held[i], rows[i] < all_rows);
    }
  }
}

// The `put` of a caller's result.
struct Deliver {
  Vec* out;
  View<int32> invalid;

  WS_INLINE void operator()(uint32 index, const Vec& vector, bool exists) const {
    store(out[index].at, vector);
    if (!exists && index % VECTORS == 0 && invalid.data) ws::atomic_increment(invalid.data);
  }
};

struct Scales {
  const View<const int32>& table;
  const View<int32>& out;
  int words, entries_per_token;
};

// For `count` entries, of which the first is the call's entry `first`.
template <class IndexOf>
WS_INLINE void gather_scales(int first, int count, uint32 all_rows, IndexOf index_of,
                             const Scales& scales) {
  for (int i = block_index() * THREADS + thread_index(); i < count * scales.words;
       i += block_count() * THREADS) {
    const int entry = first + i / scales.words, word = i % scales.words;
    const uint32 row = index_of(entry - first);
    scales.out(entry / scales.entries_per_token,
               entry % scales.entries_per_token * scales.words + word) =
        row < all_rows ? scales.table(row, word) : 0;
  }
}
