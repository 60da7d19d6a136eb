// The math warpgroups' loop for MXFP4 weights. They are the instruction's tall operand, which may
// come from registers, so they are decoded there and never go back to shared memory.
#pragma once
#include "gemm/tma/pipeline.cuh"

static_assert(!IS_MXFP4 || (SWAPPED && wgmma::COLUMNS == TILE_M),
              "MXFP4 needs a swapped tile that is one instruction wide");

// `release(stage)` hands a stage back. `tokens` is where they lie in the first one.
template <class Sums, class Release>
WS_INLINE void decode_and_multiply(Shared& shared, Ring& ring, wgmma::Operand tokens, Sums& sums,
                                   Release release) {
  constexpr int SLABS = Sums::SLABS, PER_MATRIX = SLABS / MATRICES;
  constexpr int SLAB_UNITS = wgmma::ROWS / mxfp4::UNIT_ROWS;
  // A batch is one scale block. The next is decoded while it is multiplied.
  constexpr int BATCH = mxfp4::LANE_WORDS / 2;
  auto& slabs = reinterpret_cast<wgmma::Accumulators(&)[SLABS]>(sums.values);
  const int own_unit =
      sums.warpgroup * PER_MATRIX * SLAB_UNITS + thread_index() % WARPGROUP_SIZE / WARP_SIZE;

  const Steps steps;
  uint32 previous = 0;
#pragma unroll 1
  for (int step = steps.first; step < steps.end; ++step, ring.advance()) {
    const Stage& stage = shared.stages[ring.stage];
    const wgmma::Operand wide = {tokens.sixteenths +
                                 ring.stage * static_cast<uint32>(sizeof(Stage) / 16)};
    shared.full[ring.stage].wait(ring.parity);
    mxfp4::Codes codes[SLABS];
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab)
      codes[slab] = mxfp4::Codes::of(
          stage.units(slab / PER_MATRIX)[own_unit + slab % PER_MATRIX * SLAB_UNITS]);

#pragma unroll
    for (int first = 0; first < mxfp4::LANE_WORDS; first += BATCH) {
      mxfp4::Terms terms[BATCH * SLABS];
#pragma unroll
      for (int i = 0; i < BATCH * SLABS; ++i) terms[i] = codes[i % SLABS].decode(first + i / SLABS);
      wgmma::begin();
#pragma unroll
      for (int i = 0; i < BATCH * SLABS; ++i)
        wgmma::multiply(slabs[i % SLABS], terms[i].pairs,
                        wide + (first + i / SLABS) * wgmma::DEPTH_BYTES);
      wgmma::commit();
      wgmma::await_older();
      if (first == 0 && step > steps.first) release(previous);
    }
    previous = ring.stage;
  }
#pragma unroll
  for (int slab = 0; slab < SLABS; ++slab) wgmma::await(slabs[slab]);
  release(previous);
}
