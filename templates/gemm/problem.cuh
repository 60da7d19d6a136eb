// The parameters that every GEMM template has.
#pragma once
#include "include/numeric.cuh"

enum class Scales { none, tensor, row, block };
enum class Grouping { dense, ends, row_ids, masked };
enum class Pair { none, share_a, share_b };

// clang-format off
using In = {{DTYPE}};
using Out = {{OUT}};
constexpr int N = {{N}};
constexpr int K = {{K}};
constexpr Scales A_SCALES = Scales::{{A_SCALES}};
constexpr Scales B_SCALES = Scales::{{B_SCALES}};
constexpr Grouping GROUPING = Grouping::{{GROUPING}};
constexpr bool GATED = {{GATED}};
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

[[maybe_unused]] constexpr bool LOADS_SCALES =
    A_SCALES == Scales::block || B_SCALES == Scales::block;

struct alignas(1024) Stage {
  uint8 a[TILE_M][ROW_BYTES];
  uint8 b[MATRICES][TILE_N][ROW_BYTES];
};

static_assert(!is_fp8<In> || is_same<In, NativeFp8>, "this target has the other FP8 format");
static_assert(is_fp8<In> == (A_SCALES != Scales::none), "FP8 needs A_SCALES; others take none");
static_assert(is_fp8<In> == (B_SCALES != Scales::none), "FP8 needs B_SCALES; others take none");
