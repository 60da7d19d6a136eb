// The math warpgroups' loop for packed weights. They are the instruction's tall operand, which may
// come from registers, so they are decoded there and never go back to shared memory.
#pragma once
#include "gemm/tma/pipeline.cuh"

static_assert(!IS_PACKED || (SWAPPED && wgmma::COLUMNS == TILE_M),
              "packed weights need a swapped tile that is one instruction wide");

// A thread's weights of one stage.
template <class Format>
struct StageCodes {
  using Codes = typename Format::Codes;
  static constexpr int SLABS = Accumulator::SLABS;
  static constexpr int ATOMS = SHARES_SLAB ? MATRICES : SLABS;
  Codes atoms[ATOMS];

  // `warp` counts within the warpgroup.
  WS_INLINE StageCodes(const Stage& stage, int warpgroup, int warp) {
    constexpr int PER_MATRIX = ceil_div(ATOMS, MATRICES),
                  SLAB_ATOMS = wgmma::ROWS / packed::ATOM_ROWS;
    const int own = SHARES_SLAB ? warp / 2 : warpgroup * PER_MATRIX * SLAB_ATOMS + warp;
#pragma unroll
    for (int i = 0; i < ATOMS; ++i)
      atoms[i] = Codes::of(stage.atoms<Format>(i / PER_MATRIX)[own + i % PER_MATRIX * SLAB_ATOMS]);
  }

  // The vote shows the assembler that the warp branches as one.
  WS_INLINE bool have_fast_path() const {
    bool own = true;
#pragma unroll
    for (int i = 0; i < ATOMS; ++i) own &= atoms[i].has_fast_path();
    return lanes_where(!own) == 0;
  }

  // Words from `first` on, slab by slab. A shared slab takes the HALF-th eight rows of two atoms.
  template <bool IS_FAST, int HALF, int COUNT>
  WS_INLINE void decode(packed::Operand (&operands)[COUNT], int first) const {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      const auto of = [word = first + i / SLABS](const Codes& codes) {
        return IS_FAST ? codes.decode_fast(word) : codes.decode(word);
      };
      operands[i] = of(atoms[i % SLABS]);
      if constexpr (SHARES_SLAB) {
        const packed::Operand gate = operands[i], up = of(atoms[ATOMS - 1]);
        operands[i] = {gate.pairs[HALF], up.pairs[HALF], gate.pairs[2 + HALF], up.pairs[2 + HALF]};
      }
    }
  }
};

// `release(stage)` hands a stage back. `tokens` is where they lie in the first one.
template <class Format, class Sums, class Release>
WS_INLINE void decode_and_multiply(Shared& shared, Ring& ring, wgmma::Operand tokens, Sums& sums,
                                   Release release) {
  constexpr int SLABS = Sums::SLABS;
  // A batch is half a stage. The next is decoded while it is multiplied.
  constexpr int BATCH = packed::LANE_WORDS / 2;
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
    const StageCodes<Format> codes(shared.stages[ring.stage], sums.warpgroup, warp);
    const bool is_fast = codes.have_fast_path();

#pragma unroll
    for (int first = 0; first < packed::LANE_WORDS; first += BATCH) {
      packed::Operand operands[BATCH * SLABS];
      if (takes_second_half)
        is_fast ? codes.template decode<true, 1>(operands, first)
                : codes.template decode<false, 1>(operands, first);
      else
        is_fast ? codes.template decode<true, 0>(operands, first)
                : codes.template decode<false, 0>(operands, first);
      wgmma::begin();
#pragma unroll
      for (int i = 0; i < BATCH * SLABS; ++i)
        wgmma::multiply(slabs[i % SLABS], operands[i].pairs,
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
