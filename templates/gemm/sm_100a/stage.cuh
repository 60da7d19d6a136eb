// A stage of the tcgen05 loop: what it holds, how the weights come in, and who applies the scales.
#pragma once
#include "gemm/tma/boxes.cuh"
#include "include/cores.cuh"
#include "include/tcgen05.cuh"

template <class Scale>
constexpr bool IS_E8M0 = is_same<Scale, uint8> || is_same<Scale, int32>;
// Block scales that are not powers of two force each k-block's sums out of tensor memory.
constexpr bool PROMOTES =
    (A_SCALES == Scales::block && !IS_E8M0<AScale>) || (B_BLOCK_ROWS > 0 && !IS_E8M0<BScale>);
// The instruction applies the others, and those of packed weights.
constexpr bool IS_BLOCK_SCALED = IS_PACKED || (LOADS_SCALES && !PROMOTES);

// The gate's rows and then up's. Each block of a pair holds half of them.
constexpr int WEIGHT_ROWS = MATRICES * TILE_N;
constexpr int HELD_ROWS = WEIGHT_ROWS / tcgen05::BLOCKS;
constexpr int STEPS = ROW_BYTES / tcgen05::MMA_K_BYTES;

template <class Format, bool = Format::IS_PACKED>
struct AtomOf {
  using Type = typename Format::Atom;
};
template <class Format>
struct AtomOf<Format, false> {
  using Type = cores::Atom<8, 16, 32>;
};
using PackedAtom = AtomOf<WeightFormat>::Type;

constexpr bool PADS_CODES = IS_PACKED && PackedAtom::CORE_BYTES == 8;
// The barrier counts no padding.
constexpr int WEIGHT_COPY_BYTES = HELD_ROWS * ROW_BYTES / (PADS_CODES ? 2 : 1);
// What a row has of one slice.
constexpr int SLICE_ROW_BYTES = ROW_BYTES / STAGE_SLICES;

// The scales of one k-block, or of one step of NVFP4. Both blocks of a pair have all the weights'.
struct Panels {
  static constexpr int OF_WEIGHTS = ceil_div(WEIGHT_ROWS, 128);
  static constexpr int COLUMNS = (1 + OF_WEIGHTS) * tcgen05::ScalePanel::COLUMNS;
  tcgen05::ScalePanel tokens, weights[OF_WEIGHTS];
};
constexpr int PANEL_SETS = TAKES_FP4 ? STEPS : 1;

struct StageScales {
  Panels panels[PANEL_SETS];
  // As memory has them.
  Vector<uint8, PackedAtom::BLOCKS> of_codes[STAGE_SLICES][IS_PACKED ? WEIGHT_ROWS : 8];
  Vector<uint32, STEPS> of_tokens[TAKES_FP4 ? TILE_M : 1];
};

struct alignas(1024) Stage {
  uint8 a[TILE_M][ROW_BYTES];
  // Packed weights lie slice after slice, and then atom after atom.
  uint8 b[HELD_ROWS * ROW_BYTES + (IS_BLOCK_SCALED ? sizeof(StageScales) : 0)];

  WS_INLINE StageScales& scales() {
    return reinterpret_cast<StageScales&>(b[HELD_ROWS * ROW_BYTES]);
  }

  WS_INLINE uint8* weights(int slice, int row) {
    return b + (IS_PACKED ? (slice * HELD_ROWS + row) * SLICE_ROW_BYTES : row * ROW_BYTES);
  }

  WS_INLINE uint64 tokens_operand(int step) {
    return tcgen05::operand(&a[0][step * tcgen05::MMA_K_BYTES]);
  }

  WS_INLINE uint64 weights_operand(int row, int step) {
    if constexpr (!IS_PACKED)
      return tcgen05::operand(weights(0, row) + step * tcgen05::MMA_K_BYTES);
    constexpr int PER_SLICE = STEPS / STAGE_SLICES;
    return tcgen05::operand_of_cores(
        weights(step / PER_SLICE, row) + step % PER_SLICE * 8 * tcgen05::MMA_K_BYTES,
        8 * SLICE_ROW_BYTES);
  }
};

// The map that pads has a core matrix for a row, and all atoms for batches. So a tile's atoms past
// N or K are other weights, to which their scales of zero leave no size.
WS_INLINE Coordinates codes_at(int group, int first_column, int k_block, int piece) {
  if constexpr (!PADS_CODES) return atoms_at(group, first_column, k_block, piece);
  const int slice = group * PACKED_SLICES + k_block * STAGE_SLICES + piece;
  return {0, 0, slice * ceil_div(N, packed::ATOM_ROWS) + first_column / packed::ATOM_ROWS};
}

template <class... Policy>
WS_INLINE void load_weights(Stage& stage, const TensorMap& b, const TensorMap& up, const Tile& tile,
                            int k_block, Barrier& full, Policy... policy) {
  constexpr int BOX_ROWS = ws::min(TILE_N, HELD_ROWS);
#pragma unroll
  for (int row = 0; row < HELD_ROWS; row += BOX_ROWS) {
    const int among_all = row + (tcgen05::BLOCKS == 2 ? rank_in_cluster() * HELD_ROWS : 0);
    const TensorMap& map = among_all < TILE_N ? b : up;
    const int column = tile.first_column + among_all % TILE_N;
#pragma unroll
    for (int i = 0; i < (IS_PACKED ? STAGE_SLICES : 1); ++i)
      load_box(stage.weights(i, row), map,
               IS_PACKED ? codes_at(tile.group, column, k_block, i)
                         : weights_at(tile.group, column, k_block),
               full, policy...);
  }
}
