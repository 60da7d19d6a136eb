// The parameters that every GEMM template has.
#pragma once
// clang-format off
#include "formats/{{B_SCALES}}.cuh"
// clang-format on
#include "include/stored.cuh"

// What one scale of the activations, or of the result, covers.
enum class Scales { none, tensor, row, block };
enum class Grouping { dense, ends, row_ids, masked };
enum class Pair { none, share_a, share_b };

// clang-format off
using In = {{DTYPE}};
using Out = {{OUT}};
using AScale = {{A_SCALE}};
using BScale = {{B_SCALE}};
constexpr int N = {{N}};
constexpr int K = {{K}};
constexpr Scales A_SCALES = Scales::{{A_SCALES}};
constexpr Scales OUT_SCALES = Scales::{{OUT_SCALES}};
constexpr Grouping GROUPING = Grouping::{{GROUPING}};
constexpr bool GATED = {{GATED}};
constexpr bool UNGATED = {{UNGATED}};
constexpr bool INTERLEAVED = {{INTERLEAVED}};
constexpr bool BIASED = {{BIASED}};
constexpr int TILE_M = {{TILE_M}};
constexpr int TILE_N = {{TILE_N}};
constexpr int SHARED_BYTES = {{SHARED_BYTES}};
// clang-format on

// Matrices of weights that one output needs: a gated GEMM has a gate and an up matrix.
constexpr int MATRICES = GATED ? 2 : 1;

// A stage holds one k-block, which is one swizzled row of each operand.
constexpr int ROW_BYTES = 128;
// Whether the rows of type `In` have been rounded to NVFP4, as `a` then holds them.
constexpr bool TAKES_FP4 = WeightFormat::TAKES_FP4;
constexpr int BLOCK_K = TAKES_FP4 ? 2 * ROW_BYTES : ROW_BYTES / sizeof(In);
constexpr int K_BLOCKS = ceil_div(K, BLOCK_K);

// Rows of b that share a scale in each stage, or 0 if its scales do not change along K.
constexpr int B_BLOCK_ROWS = WeightFormat::SCALE_K == WHOLE ? 0 : WeightFormat::SCALE_ROWS;
// Such a scale serves one stage, or several in a row.
constexpr int STAGES_PER_B_SCALE = B_BLOCK_ROWS > 0 ? WeightFormat::SCALE_K / BLOCK_K : 1;
static_assert(WeightFormat::SCALE_K % BLOCK_K == 0 &&
                  (B_BLOCK_ROWS <= 1 || B_BLOCK_ROWS == SCALE_BLOCK),
              "a format with other scale blocks must be packed");
[[maybe_unused]] constexpr bool LOADS_SCALES = A_SCALES == Scales::block || B_BLOCK_ROWS > 0;

// Interleaved weights change between b and up after this many rows.
constexpr int INTERLEAVE = 8;
static_assert(!INTERLEAVED || (GATED && N % TILE_N == 0), "interleaved weights fill whole tiles");

// Whether the epilogue works out a scale for each 128 channels of a row.
constexpr bool WRITES_SCALES = is_fp8<Out> && OUT_SCALES == Scales::block;

constexpr bool IS_PACKED = WeightFormat::IS_PACKED;
constexpr int TILE_ATOMS = TILE_N / packed::ATOM_ROWS;
// FP8 or FP4 times packed weights, whose scales the matrix instruction applies.
constexpr bool USES_SCALED_MMA =
    TAKES_FP4 || (IS_PACKED && is_fp8<In> && !is_fp8<WeightFormat::Decoded>);
// With FP8 rows a stage holds two, and with FP4 four.
constexpr int STAGE_SLICES = BLOCK_K / packed::ATOM_K;
constexpr int PACKED_SLICES = ceil_div(K, packed::ATOM_K);
// Of one matrix in a stage.
constexpr int WEIGHT_BYTES =
    IS_PACKED ? STAGE_SLICES * TILE_ATOMS * WeightFormat::ATOM_BYTES : TILE_N * ROW_BYTES;

// That of all main loops but tcgen05.
struct alignas(1024) PlainStage {
  uint8 a[TILE_M][ROW_BYTES];
  uint8 b[MATRICES][ceil_div(WEIGHT_BYTES, ROW_BYTES)][ROW_BYTES];

  // What `b` holds if it is packed. Its callers are templates too, as other formats have no atoms.
  template <class Format>
  WS_INLINE const typename Format::Atom* atoms(int matrix, int slice = 0) const {
    return reinterpret_cast<const typename Format::Atom*>(b[matrix]) + slice * TILE_ATOMS;
  }
};

static_assert(!(GATED && UNGATED), "a GEMM is GATED or UNGATED, not both");
static_assert(!IS_PACKED || is_same<In, WeightFormat::Decoded> ||
                  (USES_SCALED_MMA && WeightFormat::SUITS_SCALED_MMA),
              "packed weights take activations of the type that they decode to, or FP8 where an "
              "instruction does that");
static_assert(!USES_SCALED_MMA || TILE_N % 64 == 0,
              "a block-scaled instruction takes tiles of 64 channels or more");
static_assert(!is_fp8<In> || is_same<In, NativeFp8>, "this target has the other FP8 format");
static_assert((is_fp8<In> || TAKES_FP4) == (A_SCALES != Scales::none),
              "FP8 and FP4 need A_SCALES; others take none");
static_assert(is_fp8<In> == WeightFormat::HAS_SCALES || IS_PACKED,
              "FP8 needs B_SCALES; others take none");
