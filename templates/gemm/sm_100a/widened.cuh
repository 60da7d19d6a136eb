// A stage's MXFP4 weights as the block-scaled instruction takes them.
#pragma once
#include "gemm/problem.cuh"
#include "include/tcgen05.cuh"

struct alignas(1024) Widened {
  static constexpr int PANELS = ceil_div(tcgen05::COLUMNS, 128);
  // In tensor memory: four columns for the scales of `a`, and four for each panel of `b`.
  static constexpr int SCALE_COLUMNS = 16;

  // Swizzled as other operands are. Each 16 bytes hold 16 codes in their first half.
  uint8 codes[tcgen05::COLUMNS][ROW_BYTES];
  tcgen05::ScalePanel ones, scales[PANELS];

  // Called by a whole warp, which is in step again when it returns.
  template <class Format>
  WS_INLINE void fill(const Stage& stage) {
    const int lane = lane_index(), row = lane / 4, word = lane % 4;
#pragma unroll 2
    for (int i = 0; i < MATRICES * TILE_ATOMS * STAGE_SLICES; ++i) {
      const int slice = i % STAGE_SLICES, index = i / STAGE_SLICES;
      const auto& atom = stage.atoms<Format>(index / TILE_ATOMS, slice)[index % TILE_ATOMS];
      // Pair p of these four lanes is terms 8 (p / 2) on, of row + 8 (p % 2).
      uint32 pairs[4] = {};
#pragma unroll
      for (int n = 0; n < 16; ++n)
        pairs[n % 4] |= (atom.lanes[4 * row + n / 4].at[word] >> n % 4 * 8 & 0xff) << n / 4 * 8;
#pragma unroll
      for (int half = 0; half < 2; ++half)
        *reinterpret_cast<Vector<uint32, 2>*>(
            &codes[16 * index + 8 * half + row][((4 * slice + word) ^ row) * 16]) = {
            pairs[half], pairs[2 + half]};
    }
#pragma unroll 1
    for (int column = lane; column < tcgen05::COLUMNS; column += WARP_SIZE) {
      uint32 bytes = 0;
#pragma unroll
      for (int block = 0; block < 4; ++block)
        bytes |= stage.atoms<Format>(column / TILE_N, block / 2)[column % TILE_N / 16].scale(
                     column % 16, block % 2)
                 << 8 * block;
      scales[column / 128].of(column % 128) = bytes;
      // The activations' own scales are not powers of two, so they are applied afterwards.
      ones.of(column % 128) = 0x7f7f7f7f;
    }
    fence_copy_engine();
    sync_warp();
  }

  // One thread starts the k-block's instructions, which overwrite the accumulators. `room` is
  // SCALE_COLUMNS of tensor memory.
  WS_INLINE void multiply(const Stage& stage, uint32 acc, uint32 room) const {
    tcgen05::copy_scales(room, ones);
#pragma unroll
    for (int panel = 0; panel < PANELS; ++panel)
      tcgen05::copy_scales(room + 4 + 4 * panel, scales[panel]);
#pragma unroll
    for (int block = 0; block < 4; ++block)
      tcgen05::multiply_scaled(acc, tcgen05::operand(&stage.a[0][block * tcgen05::MMA_K_BYTES]),
                               tcgen05::operand(&codes[0][block * tcgen05::MMA_K_BYTES]), room,
                               room + 4, block, block > 0);
  }
};
