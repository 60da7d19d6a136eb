// The main loop for CDNA3 and CDNA4. All waves have the same role, and in each step they
//
//   wait for the oldest k-block in flight    loader.cuh
//   ask for the one that is AHEAD of it      loader.cuh, scales.cuh
//   multiply by MFMA                         warp/operands.cuh, warp/fragment.cuh
//
// A large tile has two waves on each SIMD, so one multiplies while the other waits for LDS.
#pragma once
#include "gemm/cdna/loader.cuh"
#include "gemm/cdna/scales.cuh"

// With two waves on a SIMD, all registers are of the one kind. Merged reads of LDS would lose their
// alias information; see read_apart.
#define WS_CDNA_KERNEL __attribute__((amdgpu_waves_per_eu(2), target("no-load-store-opt")))

// clang-format off
constexpr int AHEAD = {{AHEAD}};
// clang-format on
constexpr int STAGES =
    LOADS_TO_LDS ? AHEAD + 1 : ws::min(2, SHARED_BYTES / static_cast<int>(sizeof(Stage)));
static_assert(STAGES >= 1 && STAGES * sizeof(Stage) <= SHARED_BYTES,
              "SHARED_BYTES is too small for the stages of this tile");

// On CDNA4 all codes have their fast path, by the chip's own conversions.
constexpr bool DECODES_FAST = LOADS_TO_LDS;

// Then the compiler must not read far ahead.
constexpr bool IS_CROWDED = !LOADS_TO_LDS && MATRICES * ATOMS_M * ATOMS_N > 24;

// The weights of a slice stay in registers while the tokens pass by, an atom at a time.
WS_INLINE void multiply_stage(Stage& stage, Fragment& acc) {
#pragma unroll
  for (int slice = 0; slice < SLICES; ++slice) {
    Weights b;
    b.load<DECODES_FAST>(stage, slice);
#pragma unroll
    for (int i = 0; i < ATOMS_M; ++i) {
      atom::Operand<In> a[1];
      load_atoms<false>(a, stage.a, Fragment::first_row() + 16 * i, slice);
#pragma unroll
      for (int n = 0; n < MATRICES * ATOMS_N; ++n)
        atom::multiply(acc.atoms[n / ATOMS_N][i][n % ATOMS_N], a[0],
                       b.atoms[n / ATOMS_N][n % ATOMS_N]);
      if (IS_CROWDED && i % 2 == 1) keep_order();
    }
  }
}

// With block scales, each atom is multiplied over the whole k-block, then scaled and added. So few
// partial sums are held at once.
WS_INLINE void multiply_and_promote(Stage& stage, const BlockScales& scales, Fragment& acc) {
  Weights b[SLICES];
#pragma unroll
  for (int slice = 0; slice < SLICES; ++slice) b[slice].load<DECODES_FAST>(stage, slice);
#pragma unroll
  for (int i = 0; i < ATOMS_M; ++i) {
    atom::Operand<In> a[SLICES][1];
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice)
      load_atoms<false>(a[slice], stage.a, Fragment::first_row() + 16 * i, slice);
#pragma unroll
    for (int n = 0; n < MATRICES * ATOMS_N; ++n) {
      const int matrix = n / ATOMS_N, j = n % ATOMS_N;
      atom::Accumulators partial = {};
#pragma unroll
      for (int slice = 0; slice < SLICES; ++slice)
        atom::multiply(partial, a[slice][0], b[slice].atoms[matrix][j]);
      // The instruction reads a pair of registers, and would wait for a load into the unused one.
      atom::Lanes<float, 2> scale = scales.rows[i] * scales.of_atom(matrix, j);
      if (AHEAD > 1) scale = pinned(scale);
#pragma unroll
      for (int c = 0; c < 4; ++c)
        acc.atoms[matrix][i][j][c] = ws::fma(scale[c % 2], partial[c], acc.atoms[matrix][i][j][c]);
    }
    if (IS_CROWDED) keep_order();
  }
  // The compiler would put the additions off, and hold the partial sums of several steps.
#pragma unroll
  for (int n = 0; AHEAD > 1 && n < MATRICES * ATOMS_M * ATOMS_N; ++n) {
    auto& four = acc.atoms[n / ATOMS_N / ATOMS_M][n / ATOMS_N % ATOMS_M][n % ATOMS_N];
    const auto held = pinned(atom::Lanes<float, 4>{four[0], four[1], four[2], four[3]});
    for (int c = 0; c < 4; ++c) four[c] = held[c];
  }
}

class Pipeline {
 public:
  // What waits in registers needs a place of its own in the code.
  static constexpr int SLOTS = !LOADS_TO_LDS || LOADS_SCALES ? AHEAD : 1;

  WS_INLINE Pipeline(const Operands& from, const Tile& tile, int end)
      : operands(from, tile), scales(from, tile), end(end) {}

  WS_INLINE void start(int slot, Stage& stage, int k_block) {
    scales.start(fetched[slot], k_block);
    // With one k-block in flight no wait counts loads, and a branch is cheaper than empty ranges.
    constexpr bool MAY_SKIP = LOADS_TO_LDS && AHEAD == 1 && !LOADS_SCALES;
    if (!MAY_SKIP || k_block < end)
      operands.start(loads[slot], stage, k_block, MAY_SKIP || k_block < end);
  }

  WS_INLINE void step(int slot, Stage& reading, Stage& filling, int k_block, Fragment& acc) {
    if constexpr (LOADS_TO_LDS) {
      buffer::await_loads<(AHEAD - 1) * InFlight::LOADS>();
    } else {
      if constexpr (STAGES == 1) buffer::sync_lds();
      operands.land(loads[slot], reading);
    }
    // Past this, the stage to read is whole, and the one that was read last may be filled.
    buffer::sync_lds();
    const BlockScales present(fetched[slot], k_block);
    keep_order();
    start(slot, filling, k_block + AHEAD);
    keep_order();
    if constexpr (LOADS_SCALES)
      multiply_and_promote(reading, present, acc);
    else
      multiply_stage(reading, acc);
    keep_order();
  }

 private:
  const StageLoader operands;
  const ScaleLoader scales;
  const int end;
  InFlight loads[SLOTS];
  FetchedScales fetched[SLOTS];
};

// Adds the tile's GEMM to `acc`. The stages are free again when this returns.
WS_INLINE void multiply_tile(Stage* stages, const Operands& from, Tile& tile, KRange range,
                             Fragment& acc) {
  tile = {uniform(tile.group), uniform(tile.first_row), uniform(tile.first_column),
          uniform(tile.rows)};
  const KRange k_blocks = MAY_SPLIT ? KRange{uniform(range.first), uniform(range.end)} : range;
  Pipeline pipeline(from, tile, k_blocks.end);
#pragma unroll
  for (int i = 0; i < AHEAD; ++i) {
    pipeline.start(i % Pipeline::SLOTS, stages[i % STAGES], k_blocks.first + i);
    keep_order();
  }

  int reading = 0, filling = AHEAD % STAGES;
#pragma unroll 1
  for (int k_block = k_blocks.first; k_block < k_blocks.end;) {
#pragma unroll
    for (int slot = 0; slot < Pipeline::SLOTS; ++slot, ++k_block) {
      // A last round that is not whole multiplies zeros, or the waits would count for the shortest
      // path.
      pipeline.step(slot, stages[reading], stages[filling], k_block, acc);
      filling = reading;
      reading = reading + 1 == STAGES ? 0 : reading + 1;
    }
  }
  // The loads past the end write their zeros too.
  if constexpr (LOADS_TO_LDS) buffer::await_loads<0>();
  sync_block();
  acc.thread = pinned(thread_index()) & (THREADS - 1);
}
