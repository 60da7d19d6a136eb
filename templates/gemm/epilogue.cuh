// What happens to a tile's accumulators before they are stored. It knows no main loop, only a
// fragment:
//
//   ROWS, COLUMNS          how many distinct rows and columns this thread holds
//   row(r), column(c)      where they lie in the tile
//   column_offset(c)       column(c) - column(0), which is the same in every thread
//   row_offset(r)          likewise
//   at(matrix, r, c)       the sum there, for the gate (0) or up (1) matrix
//   max_along_rows(v, s)   makes v[r] the largest over all threads that share row r
//   is_row_leader()      true in one of the threads that share a row
//
// An activation's header defines `activate(gate, up, alpha, limit)`. Without a gate, `up` is 1.
#pragma once
// clang-format off
#include "activations/{{ACTIVATION}}.cuh"
// clang-format on
#include "gemm/tile.cuh"

static_assert(!WRITES_SCALES || TILE_N == SCALE_BLOCK, "an FP8 tile is one scale block wide");

struct Epilogue {
  const View<const AScale>& a_scales;
  const View<const BScale>& b_scales;
  const View<const BScale>& up_scales;
  const View<fp32>& out_scales;
  const View<const uint8>& b_bias;
  const View<const uint8>& up_bias;
  int bias_type;
  float alpha, limit;
  // Null, or which of a's `token_count` rows each row of the GEMM has read.
  const int32* sources;
  int token_count;

  // Called before a tile is multiplied, so that what it needs is at hand afterwards.
  template <class Fragment, class Hooks>
  WS_INLINE void prepare(Fragment&& acc, const Tile& tile, const Hooks& hooks) const {
    if constexpr (Hooks::HAS_EPILOGUE) hooks.template finish<true>(acc, tile);
    if constexpr (BIASED) {
      // The lanes of a warp go through the tile's width in strides of a memory sector.
      const int column = ws::min(tile.first_column + lane_index() * 8 % TILE_N, N - 1);
      prefetch(&b_bias(tile.group, column));
      if constexpr (GATED) prefetch(&up_bias(tile.group, column));
    }
  }

  // Leaves the result in matrix 0.
  template <class Fragment, class Hooks>
  WS_INLINE void apply(Fragment& acc, const Tile& tile, float* scratch, const Hooks& hooks) const {
    if constexpr (A_SCALES == Scales::row) scale_rows(acc, tile);
    if (BIASED && bias_type != BIAS_CONTIGUOUS_FP32)
      finish_columns<false>(acc, tile);
    else if constexpr (SCALES_COLUMNS || BIASED)
      finish_columns<true>(acc, tile);
    if constexpr ((GATED || UNGATED) && !Hooks::JOINS_GATE) apply_activation(acc);
    if constexpr (Hooks::HAS_EPILOGUE) hooks.template finish<false>(acc, tile);
    if constexpr (WRITES_SCALES) requantize(acc, tile, scratch);
    if constexpr (is_fp8<Out> && !WRITES_SCALES) divide(acc, out_scales(0));
  }

 private:
  static constexpr bool SCALES_COLUMNS = WeightFormat::HAS_SCALES && WeightFormat::SCALE_K == WHOLE;

  template <class Fragment>
  WS_INLINE void scale_rows(Fragment& acc, const Tile& tile) const {
#pragma unroll
    for (int r = 0; r < Fragment::ROWS; ++r) {
      int row = tile.first_row + ws::min(acc.row(r), tile.rows - 1);
      if (sources) row = ws::clamp(sources[row], 0, token_count - 1);
      const float scale = scale_at(a_scales, tile.batch(), row, 0);
#pragma unroll
      for (int i = 0; i < MATRICES * Fragment::COLUMNS; ++i)
        acc.at(i % MATRICES, r, i / MATRICES) *= scale;
    }
  }

  // A template, so that packed scales, which never come here, need not compile.
  template <class Stored = BScale>
  WS_INLINE float column_scale(int matrix, const Tile& tile, uint32 column) const {
    if constexpr (SCALES_COLUMNS) {
      const View<const BScale>& scales = matrix == 0 ? b_scales : up_scales;
      // The host keeps this step within 32 bits, so that an address takes one instruction.
      const uint32 step = WeightFormat::SCALE_ROWS == 1 ? scales.stride[1] * sizeof(BScale) : 0;
      const uint8* const first = reinterpret_cast<const uint8*>(&scales(tile.group, 0, 0));
      return WeightFormat::SCALE_FACTOR *
             scale_of(*reinterpret_cast<const Stored*>(first + uint64{column} * step));
    } else {
      return 1.0f;
    }
  }

  // Contiguous fp32 biases lie at constant offsets, which need no address arithmetic.
  template <bool IS_CONTIGUOUS_FP32, class Fragment>
  WS_INLINE void finish_columns(Fragment& acc, const Tile& tile) const {
    const int first = tile.first_column + acc.column(0);
    // The host keeps this step within 32 bits too, and the same for both biases.
    const uint32 step = IS_CONTIGUOUS_FP32 ? sizeof(float) : b_bias.stride[2];
    const uint8* const biases[2] = {opaque(b_bias.row(tile.group) + int64{first} * step),
                                    opaque(up_bias.row(tile.group) + int64{first} * step)};
    // Blackwell's threads hold a long row, whose biases would all be loaded at once, and spill.
    constexpr bool IS_BATCHED = BIASED && Fragment::ROWS == 1 && MATRICES * Fragment::COLUMNS > 64;
    const int type = IS_CONTIGUOUS_FP32 ? BIAS_CONTIGUOUS_FP32 : bias_type;
#pragma unroll
    for (int i = 0; i < MATRICES * Fragment::COLUMNS; ++i) {
      const int matrix = i % MATRICES, c = i / MATRICES, offset = Fragment::column_offset(c);
      if (IS_BATCHED && i % 32 == 0) sync_warp();
      const float scale = column_scale(matrix, tile, ws::min(first + offset, N - 1));
      const bool has_bias = BIASED && (N % TILE_N == 0 || first < N - offset);
      // With a step that is not constant, a guard on each load would spill, so columns past the
      // edge read the last one.
      const int place = IS_CONTIGUOUS_FP32 ? offset : ws::min(offset, N - 1 - first);
      float bias = 0.0f;
      if (has_bias || !IS_CONTIGUOUS_FP32)
        bias = read_bias(biases[matrix] + int64{step} * place, type);
      if (!has_bias) bias = 0.0f;
#pragma unroll
      for (int r = 0; r < Fragment::ROWS; ++r) {
        float& sum = acc.at(matrix, r, c);
        sum = BIASED ? ws::fma(sum, scale, bias) : sum * scale;
      }
    }
  }

  template <class Fragment>
  WS_INLINE void apply_activation(Fragment& acc) const {
#pragma unroll
    for (int i = 0; i < Fragment::ROWS * Fragment::COLUMNS; ++i) {
      const int r = i % Fragment::ROWS, c = i / Fragment::ROWS;
      acc.at(0, r, c) =
          activate(acc.at(0, r, c), GATED ? acc.at(MATRICES - 1, r, c) : 1.0f, alpha, limit);
    }
  }

  template <class Fragment>
  static WS_INLINE void divide(Fragment& acc, float scale) {
    const float inverse = reciprocal(scale);
#pragma unroll
    for (int i = 0; i < Fragment::ROWS * Fragment::COLUMNS; ++i)
      acc.at(0, i % Fragment::ROWS, i / Fragment::ROWS) *= inverse;
  }

  // Columns past N hold zeros, so they never raise a scale.
  template <class Fragment>
  WS_INLINE void requantize(Fragment& acc, const Tile& tile, float* scratch) const {
    float largest[Fragment::ROWS] = {};
#pragma unroll
    for (int i = 0; i < Fragment::ROWS * Fragment::COLUMNS; ++i) {
      const int r = i % Fragment::ROWS, c = i / Fragment::ROWS;
      largest[r] = max_of(largest[r], magnitude(acc.at(0, r, c)));
    }
    acc.max_along_rows(largest, scratch);

#pragma unroll
    for (int r = 0; r < Fragment::ROWS; ++r) {
      const float scale = fp8_scale(largest[r]);
      if (acc.is_row_leader() && acc.row(r) < tile.rows)
        out_scales(tile.batch(), tile.first_row + acc.row(r), tile.first_column / TILE_N) = scale;
      const float inverse = reciprocal(scale);
#pragma unroll
      for (int c = 0; c < Fragment::COLUMNS; ++c) acc.at(0, r, c) *= inverse;
    }
  }
};
