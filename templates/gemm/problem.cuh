// The parameters that every GEMM template has.
#pragma once
#include "include/mxfp4.cuh"
#include "include/stored.cuh"

enum class Scales { none, tensor, row, block, row_block, mxfp4 };
enum class Activation { silu, clamped_silu, limited_silu, gelu, gelu_tanh };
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
constexpr Scales B_SCALES = Scales::{{B_SCALES}};
constexpr Scales OUT_SCALES = Scales::{{OUT_SCALES}};
constexpr Grouping GROUPING = Grouping::{{GROUPING}};
constexpr bool GATED = {{GATED}};
constexpr bool INTERLEAVED = {{INTERLEAVED}};
constexpr Activation ACTIVATION = Activation::{{ACTIVATION}};
constexpr bool BIASED = {{BIASED}};
constexpr int TILE_M = {{TILE_M}};
constexpr int TILE_N = {{TILE_N}};
constexpr int SHARED_BYTES = {{SHARED_BYTES}};
// clang-format on

// Matrices of weights that one output needs: a gated product has a gate and an up matrix.
constexpr int MATRICES = GATED ? 2 : 1;

// A stage is one swizzled row deep, which for FP8 is also one scale block.
constexpr int ROW_BYTES = 128;
constexpr int STAGE_DEPTH = ROW_BYTES / sizeof(In);
constexpr int STEPS = ceil_div(K, STAGE_DEPTH);

// Rows of b that share a scale in each stage, or 0 if its scales do not change along K.
constexpr int B_BLOCK_ROWS =
    B_SCALES == Scales::block ? SCALE_BLOCK : B_SCALES == Scales::row_block;
[[maybe_unused]] constexpr bool LOADS_SCALES = A_SCALES == Scales::block || B_BLOCK_ROWS > 0;

// Interleaved weights change between b and up after this many rows.
constexpr int INTERLEAVE = 8;
static_assert(!INTERLEAVED || (GATED && N % TILE_N == 0), "interleaved weights fill whole tiles");

// Whether the epilogue works out a scale for each 128 channels of a row.
constexpr bool WRITES_SCALES = is_fp8<Out> && OUT_SCALES == Scales::block;

constexpr bool IS_MXFP4 = B_SCALES == Scales::mxfp4;
constexpr int TILE_UNITS = TILE_N / mxfp4::UNIT_ROWS;
// FP8 times MXFP4, whose scales the matrix instruction applies. A stage is then two slices deep.
constexpr bool IS_SCALED = IS_MXFP4 && is_fp8<In>;
constexpr int STAGE_SLICES = STAGE_DEPTH / mxfp4::UNIT_DEPTH;
constexpr int PACKED_SLICES = ceil_div(K, mxfp4::UNIT_DEPTH);
// Of one matrix in a stage.
constexpr int WEIGHT_BYTES =
    IS_MXFP4 ? STAGE_SLICES * TILE_UNITS * sizeof(mxfp4::Unit) : TILE_N * ROW_BYTES;

struct alignas(1024) Stage {
  uint8 a[TILE_M][ROW_BYTES];
  uint8 b[MATRICES][ceil_div(WEIGHT_BYTES, ROW_BYTES)][ROW_BYTES];

  // What `b` holds if it is MXFP4.
  WS_INLINE const mxfp4::Unit* units(int matrix, int slice = 0) const {
    return reinterpret_cast<const mxfp4::Unit*>(b[matrix]) + slice * TILE_UNITS;
  }
};

static_assert(!IS_MXFP4 || is_same<In, bf16> || (IS_SCALED && mxfp4::IS_NATIVE),
              "MXFP4 takes bf16 activations, and on sm_100a and gfx950 also FP8");
static_assert(!IS_SCALED || TILE_N % 64 == 0, "FP8 times MXFP4 takes tiles of 64 channels or more");
static_assert(!is_fp8<In> || is_same<In, NativeFp8>, "this target has the other FP8 format");
static_assert(is_fp8<In> == (A_SCALES != Scales::none), "FP8 needs A_SCALES; others take none");
static_assert(is_fp8<In> == (B_SCALES != Scales::none) || IS_MXFP4,
              "FP8 needs B_SCALES; others take none");
