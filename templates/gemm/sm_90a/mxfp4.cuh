// The math warpgroups' loop for MXFP4 weights. They are the instruction's tall operand, which may
// come from registers, so they are decoded there and never go back to shared memory.
#pragma once
#include "gemm/tma/pipeline.cuh"

static_assert(!IS_MXFP4 || (SWAPPED && wgmma::COLUMNS == TILE_M),
              "MXFP4 needs a swapped tile that is one instruction wide");

// A thread's weights of one stage.
struct StageCodes {
  static constexpr int SLABS = Accumulator::SLABS;
  static constexpr int UNITS = SHARES_SLAB ? MATRICES : SLABS;
  mxfp4::Codes units[UNITS];

  // `warp` counts within the warpgroup.
  WS_INLINE StageCodes(const Stage& stage, int warpgroup, int warp) {
    constexpr int PER_MATRIX = ceil_div(UNITS, MATRICES),
                  SLAB_UNITS = wgmma::ROWS / mxfp4::UNIT_ROWS;
    const int own = SHARES_SLAB ? warp / 2 : warpgroup * PER_MATRIX * SLAB_UNITS + warp;
#pragma unroll
    for (int i = 0; i < UNITS; ++i)
      units[i] = mxfp4::Codes::of(stage.units(i / PER_MATRIX)[own + i % PER_MATRIX * SLAB_UNITS]);
  }

  // The vote shows the assembler that the warp branches as one.
  WS_INLINE bool are_small() const {
    bool own = true;
#pragma unroll
    for (int i = 0; i < UNITS; ++i) own &= units[i].is_small();
    return lanes_where(!own) == 0;
  }

  // Words from `first` on, slab by slab. A shared slab takes the HALF-th eight rows of two units.
  template <bool ARE_SMALL, int HALF, int COUNT>
  WS_INLINE void decode(mxfp4::Terms (&terms)[COUNT], int first) const {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const auto of = [word = first + i / SLABS](const mxfp4::Codes& codes) {
        return ARE_SMALL ? codes.decode_small(word) : codes.decode(word);
      };
      terms[i] = of(units[i % SLABS]);
      if constexpr (SHARES_SLAB) {
        const mxfp4::Terms gate = terms[i], up = of(units[UNITS - 1]);
        terms[i] = {gate.pairs[HALF], up.pairs[HALF], gate.pairs[2 + HALF], up.pairs[2 + HALF]};
      }
    }
  }
};

// `release(stage)` hands a stage back. `tokens` is where they lie in the first one.
template <class Sums, class Release>
WS_INLINE void decode_and_multiply(Shared& shared, Ring& ring, wgmma::Operand tokens, Sums& sums,
                                   Release release) {
  constexpr int SLABS = Sums::SLABS;
  // A batch is one scale block. The next is decoded while it is multiplied.
  constexpr int BATCH = mxfp4::LANE_WORDS / 2;
  auto& slabs = reinterpret_cast<wgmma::Accumulators(&)[SLABS]>(sums.values);
  const int warp = thread_index() % WARPGROUP_SIZE / WARP_SIZE;
  const bool takes_second_half = SHARES_SLAB && lanes_where(warp % 2 == 1) != 0;

  const Steps steps;
  uint32 previous = 0;
#pragma unroll 1
  for (int step = steps.first; step < steps.end; ++step, ring.advance()) {
    const wgmma::Operand wide = {tokens.sixteenths +
                                 ring.stage * static_cast<uint32>(sizeof(Stage) / 16)};
    shared.full[ring.stage].wait(ring.parity);
    const StageCodes codes(shared.stages[ring.stage], sums.warpgroup, warp);
    const bool are_small = codes.are_small();

#pragma unroll
    for (int first = 0; first < mxfp4::LANE_WORDS; first += BATCH) {
      mxfp4::Terms terms[BATCH * SLABS];
      if (takes_second_half)
        are_small ? codes.decode<true, 1>(terms, first) : codes.decode<false, 1>(terms, first);
      else
        are_small ? codes.decode<true, 0>(terms, first) : codes.decode<false, 0>(terms, first);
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
