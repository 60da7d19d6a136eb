// A wave's 16x16 product by MFMA, and copies to LDS through registers.
// nvidia_matrix.cuh has the same interface, and describes it.
#pragma once
#include "include/amd.cuh"

namespace atom {

template <class T, int COUNT>
using Lanes = T __attribute__((ext_vector_type(COUNT)));

// A lane takes 16 bytes of row lane % 16 at a time. The instructions number K differently,
// which does no harm, since both operands are cut up in the same way.
#ifdef __gfx942__
template <class T>
constexpr int VECTORS = 1;
#else
template <class T>
constexpr int VECTORS = is_fp8<T> ? 2 : 1;
#endif
template <class T>
constexpr int MMA_K_BYTES = 64 * VECTORS<T>;

// MFMA gives a lane four consecutive rows of its first operand. That is `b` here, so that they are
// four consecutive channels of one token.
constexpr int ROWS = 1;
constexpr int FIRST_ROW_LANE = 16;
constexpr int END_ROW_LANE = 64;
using Accumulators = float[4];

WS_INLINE constexpr int row_offset(int) { return 0; }
WS_INLINE int row(int, int lane = lane_index()) { return lane % 16; }
WS_INLINE constexpr int column_offset(int c) { return c; }
WS_INLINE int column(int c, int lane = lane_index()) { return lane / 16 * 4 + c; }
WS_INLINE constexpr int index_of(int, int c) { return c; }

template <class T>
struct Operand {
  Lanes<uint64, 2> vectors[VECTORS<T>];
};

template <bool IS_B, int PITCH, class T, int COUNT, class Vec>
WS_INLINE void load(Operand<T> (&x)[COUNT], Vec vector) {
#pragma unroll
  for (int i = 0; i < COUNT * VECTORS<T>; ++i)
    x[i / VECTORS<T>].vectors[i % VECTORS<T>] = *reinterpret_cast<const Lanes<uint64, 2>*>(
        vector(lane_index() % 16, i % VECTORS<T> * 4 + lane_index() / 16) + i / VECTORS<T> * PITCH);
}

template <class T>
WS_INLINE Operand<T> of_pairs(const uint32 (&pairs)[4]) {
  return {bit_cast<Lanes<uint64, 2>>(Lanes<uint32, 4>{pairs[0], pairs[1], pairs[2], pairs[3]})};
}

template <class T>
WS_INLINE Lanes<float, 4> mfma(const Operand<T>& x, const Operand<T>& y, Lanes<float, 4> d) {
#ifdef __gfx942__
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const uint64 first = x.vectors[0][half], second = y.vectors[0][half];
    if constexpr (is_fp8<T>) {
      d = __builtin_amdgcn_mfma_f32_16x16x32_fp8_fp8(first, second, d, 0, 0, 0);
    } else if constexpr (is_same<T, bf16>) {
      using Four = Lanes<short, 4>;
      d = __builtin_amdgcn_mfma_f32_16x16x16bf16_1k(bit_cast<Four>(first), bit_cast<Four>(second),
                                                    d, 0, 0, 0);
    } else {
      using Four = Lanes<_Float16, 4>;
      d = __builtin_amdgcn_mfma_f32_16x16x16f16(bit_cast<Four>(first), bit_cast<Four>(second), d, 0,
                                                0, 0);
    }
  }
  return d;
#else
  if constexpr (is_fp8<T>) {
    // Format 0 is e4m3. The instruction's own scales are powers of two, here all 2^0.
    using Words = Lanes<int, 8 * sizeof(T)>;
    constexpr int ONES = 0x7f7f7f7f;
    return __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(bit_cast<Words>(x), bit_cast<Words>(y),
                                                            d, 0, 0, 0, ONES, 0, ONES);
  } else if constexpr (is_same<T, bf16>) {
    using Eight = Lanes<__bf16, 8>;
    return __builtin_amdgcn_mfma_f32_16x16x32_bf16(bit_cast<Eight>(x.vectors[0]),
                                                   bit_cast<Eight>(y.vectors[0]), d, 0, 0, 0);
  } else {
    using Eight = Lanes<_Float16, 8>;
    return __builtin_amdgcn_mfma_f32_16x16x32_f16(bit_cast<Eight>(x.vectors[0]),
                                                  bit_cast<Eight>(y.vectors[0]), d, 0, 0, 0);
  }
#endif
}

template <class T>
WS_INLINE void multiply(Accumulators& d, const Operand<T>& a, const Operand<T>& b) {
  const Lanes<float, 4> acc = mfma(b, a, Lanes<float, 4>{d[0], d[1], d[2], d[3]});
#pragma unroll
  for (int i = 0; i < 4; ++i) d[i] = acc[i];
}

// Of MXFP4, a lane has block lane / 16 of row lane % 16. Its 32 codes are consecutive, while its
// FP8 terms are two runs of 16 that lie 64 apart, just as `load` gives them.
struct Block {
  int words[4];
  int scale;

  // Which of a stage's two packed atoms the lane reads for an instruction.
  static WS_INLINE int half_for(int) { return lane_index() / 32; }

  template <class Atom>
  static WS_INLINE Block of(const Atom& codes, int) {
    const int row = lane_index() % 16, block = lane_index() / 16 % 2;
    Block own;
#pragma unroll
    for (int word = 0; word < 4; ++word) own.words[word] = codes.lanes[16 * word + row].at[block];
    own.scale = codes.scale(row, block);
    return own;
  }
};

#ifdef __gfx942__
constexpr bool HAS_BLOCK_SCALES = false;
#else
constexpr bool HAS_BLOCK_SCALES = true;

template <class T>
WS_INLINE void multiply(Accumulators& d, const Operand<T>& a, const Block& b) {
  // Format 4 is e2m1.
  using Words = Lanes<int, 8>;
  Words terms = {};
  __builtin_memcpy(&terms, &a, sizeof(a));
  const Lanes<float, 4> acc = __builtin_amdgcn_mfma_scale_f32_16x16x128_f8f6f4(
      Words{b.words[0], b.words[1], b.words[2], b.words[3]}, terms,
      Lanes<float, 4>{d[0], d[1], d[2], d[3]}, 4, 0, 0, b.scale, 0, 127);
#pragma unroll
  for (int i = 0; i < 4; ++i) d[i] = acc[i];
}
#endif

}  // namespace atom

// One stage waits in registers, so a single one in LDS is a pipeline already.
constexpr int MIN_STAGES = 1;
constexpr int MAX_STAGES = 2;
// The loads need the whole stage to hide behind.
constexpr int FIRST_LOADING_SLICE = 0;
constexpr int LOADING_SLICES = 1;

struct Transfer {
  atom::Lanes<uint64, 2> vector;

  WS_INLINE void start(void*, const void* global, int bytes) {
    vector = 0;
    if (bytes == 16) vector = *static_cast<const atom::Lanes<uint64, 2>*>(global);
    if (bytes == 8) vector[0] = *static_cast<const uint64*>(global);
  }

  WS_INLINE void land(void* shared) const {
    *static_cast<atom::Lanes<uint64, 2>*>(shared) = vector;
  }

  static WS_INLINE void commit() {}

  template <int LATER>
  static WS_INLINE void await() {}
};
