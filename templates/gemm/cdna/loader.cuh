// Fills the stages of the CDNA loop by buffer loads. A load past a tile's rows or past K gives
// zeros, so none is skipped, and every wave makes the same number for each k-block.
#pragma once
#include "gemm/warp/operands.cuh"
#include "include/amd_buffer.cuh"

// CDNA4 loads straight into LDS. CDNA3 holds the k-blocks that are on their way in registers.
#ifdef __gfx950__
constexpr bool LOADS_TO_LDS = true;
#else
constexpr bool LOADS_TO_LDS = false;
#endif

constexpr int K_BYTES = K * sizeof(In);
static_assert(K_BYTES % 16 == 0, "the CDNA loop takes rows of whole 16-byte vectors");

// BYTES of a stage, in chunks that the waves take in turn. A chunk that would pass the end moves
// back, and brings some bytes a second time.
template <int BYTES>
struct Chunks {
  static constexpr int ROUNDS = ceil_div(BYTES, THREADS * 16);
  static_assert(BYTES >= buffer::CHUNK_BYTES, "a tile is too narrow for a wave's load");

  buffer::Words vectors[ROUNDS];

  static WS_INLINE int start_of(int wave, int round) {
    const int start = round * THREADS * 16 + wave * buffer::CHUNK_BYTES;
    return (round + 1) * THREADS * 16 <= BYTES ? start
                                               : ws::min(start, BYTES - buffer::CHUNK_BYTES);
  }

  // `offset_of` gives the place in `range` of the vector at a byte of the stage.
  template <class OffsetOf>
  WS_INLINE void start(uint8* to, int wave, const buffer::Range& range, OffsetOf offset_of) {
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      const uint32 offset = offset_of(start_of(wave, round) + 16 * lane_index());
      if constexpr (LOADS_TO_LDS)
        range.load_to_lds(to + start_of(wave, round), offset);
      else
        vectors[round] = range.load(offset);
    }
  }

  WS_INLINE void land(uint8* to, int wave) const {
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round)
      reinterpret_cast<buffer::Words*>(to + start_of(wave, round))[lane_index()] = vectors[round];
  }
};

// ROWS rows of one operand, of which `count` exist. The host keeps them within 2 GiB, and the rows
// of weights from overlapping.
template <int ROWS, int SPREAD = 1>
class RowSource {
 public:
  static constexpr int PIECES = 1, PIECE_BYTES = ROWS * ROW_BYTES;

  WS_INLINE RowSource(const View<const In>& matrix, int batch, int first_row, int count)
      : first(reinterpret_cast<const uint8*>(matrix.row(batch, stored_row<SPREAD>(first_row)))),
        pitch(matrix.stride[1] * sizeof(In)),
        bytes(stored_row<SPREAD>(ws::min(count, ROWS) - 1) * pitch + K_BYTES) {}

  WS_INLINE buffer::Range range(int k_block, int, bool exists) const {
    return {first + k_block * ROW_BYTES, exists ? bytes - k_block * ROW_BYTES : 0};
  }

  // A lane's place in LDS is fixed, so the swizzle chooses what it loads.
  WS_INLINE uint32 offset(int k_block, uint32 place) const {
    const uint32 row = place / ROW_BYTES, byte = (lane_index() % 8 ^ lane_index() / 8) * 16;
    const bool is_past_k = K_BYTES % ROW_BYTES != 0 && k_block * ROW_BYTES + byte >= K_BYTES;
    // The masks change nothing, but allow a multiplication of 24 bits, which needs fewer registers.
    return ((stored_row<SPREAD>(row) & 0x3ff) * (pitch & 0x3fffffu) + byte) |
           (is_past_k ? buffer::OUTSIDE : 0);
  }

 private:
  const uint8* const first;
  const int pitch, bytes;
};

// A tile's atoms of packed weights, in one piece for each slice.
template <int ATOM_BYTES>
class PackedSource {
 public:
  static constexpr int PIECES = STAGE_SLICES, PIECE_BYTES = TILE_ATOMS * ATOM_BYTES;

  // The view's strides count bytes.
  WS_INLINE PackedSource(const View<const In>& matrix, int batch, int first_row, int count)
      : first(reinterpret_cast<const uint8*>(matrix.data) + batch * matrix.stride[0] +
              int64{first_row / packed::ATOM_ROWS} * ATOM_BYTES),
        bytes(ws::min(ceil_div(count, packed::ATOM_ROWS), TILE_ATOMS) * ATOM_BYTES) {}

  WS_INLINE buffer::Range range(int k_block, int piece, bool exists) const {
    constexpr int64 SLICE_BYTES = int64{ceil_div(N, packed::ATOM_ROWS)} * ATOM_BYTES;
    const int slice = k_block * PIECES + piece;
    return {first + slice * SLICE_BYTES, exists && slice < PACKED_SLICES ? bytes : 0};
  }

  WS_INLINE uint32 offset(int, uint32 place) const { return place; }

 private:
  const uint8* const first;
  const int bytes;
};

using TokenSource = RowSource<TILE_M>;
using WeightSource =
    Either<IS_PACKED, PackedSource<WeightFormat::ATOM_BYTES>, RowSource<TILE_N, 1 + INTERLEAVED>>;

// A k-block on its way.
struct InFlight {
  using OfTokens = Chunks<TokenSource::PIECE_BYTES>;
  using OfWeights = Chunks<WeightSource::PIECE_BYTES>;
  static constexpr int LOADS =
      OfTokens::ROUNDS + MATRICES * WeightSource::PIECES * OfWeights::ROUNDS;

  OfTokens a;
  OfWeights b[MATRICES][WeightSource::PIECES];
};

class StageLoader {
 public:
  WS_INLINE StageLoader(const Operands& from, const Tile& tile)
      : wave(uniform(thread_index() / WARP_SIZE)),
        a(from.a, tile.batch(), tile.first_row, tile.rows),
        b(from.b, tile.group, tile.first_column, N - tile.first_column),
        up(from.up, tile.group, tile.first_column, N - tile.first_column) {}

  WS_INLINE void start(InFlight& loads, Stage& stage, int k_block, bool exists) const {
    loads.a.start(stage.a[0], wave, a.range(k_block, 0, exists),
                  [&](uint32 place) { return a.offset(k_block, place); });
    for_each_piece(stage, [&](int matrix, int piece, uint8* to) {
      const WeightSource& source = matrix == 0 ? b : up;
      loads.b[matrix][piece].start(to, wave, source.range(k_block, piece, exists),
                                   [&](uint32 place) { return source.offset(k_block, place); });
    });
  }

  // For loads that came through registers.
  WS_INLINE void land(const InFlight& loads, Stage& stage) const {
    loads.a.land(stage.a[0], wave);
    for_each_piece(
        stage, [&](int matrix, int piece, uint8* to) { loads.b[matrix][piece].land(to, wave); });
  }

 private:
  template <class Visit>
  static WS_INLINE void for_each_piece(Stage& stage, Visit visit) {
#pragma unroll
    for (int i = 0; i < MATRICES * WeightSource::PIECES; ++i) {
      const int matrix = i / WeightSource::PIECES, piece = i % WeightSource::PIECES;
      visit(matrix, piece, stage.b[matrix][0] + piece * WeightSource::PIECE_BYTES);
    }
  }

  const int wave;
  const TokenSource a;
  const WeightSource b, up;
};
