// A warp's 16x16 product by mma.sync, and copies to shared memory by cp.async.
// amd_matrix.cuh has the same interface.
#pragma once
#include "include/nvidia.cuh"

namespace atom {

// Bytes along K that one `multiply` takes from each row.
template <class T>
constexpr int MMA_K_BYTES = 32;

// A lane holds four columns of ROWS rows. The lanes that share a row differ in the bits from
// FIRST_ROW_LANE up to END_ROW_LANE.
constexpr int ROWS = 2;
constexpr int FIRST_ROW_LANE = 1;
constexpr int END_ROW_LANE = 4;
using Accumulators = float[4 * ROWS];

WS_INLINE constexpr int row_offset(int r) { return r * 8; }
WS_INLINE int row(int r, int lane = lane_index()) { return row_offset(r) + lane / 4; }
WS_INLINE constexpr int column_offset(int c) { return c / 2 * 8 + c % 2; }
WS_INLINE int column(int c, int lane = lane_index()) { return lane % 4 * 2 + column_offset(c); }
WS_INLINE constexpr int index_of(int r, int c) { return c / 2 * 4 + r * 2 + c % 2; }

// Four matrices of 8 rows by 16 bytes. The instruction wants its registers adjacent: for `a` rows
// first, and for `b` K first.
template <class T>
struct Operand {
  uint32 words[4];
};

// Loads COUNT operands that lie PITCH bytes apart. `vector(row, index)` gives the address of the
// index-th 16 bytes in a row of the first.
template <bool IS_B, int PITCH, class T, int COUNT, class Vec>
WS_INLINE void load(Operand<T> (&x)[COUNT], Vec vector) {
  const int inner = lane_index() / 8 % 2, outer = lane_index() / 16;
  const uint32 first =
      shared_address(vector(lane_index() % 8 + 8 * (IS_B ? outer : inner), IS_B ? inner : outer));
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    uint32* const words = x[i].words;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(first + i * PITCH)
                 : "memory");
  }
}

// The operand `b` from decoded pairs, which come in the order of `a`.
template <class T>
WS_INLINE Operand<T> of_pairs(const uint32 (&pairs)[4]) {
  return {pairs[0], pairs[2], pairs[1], pairs[3]};
}

// clang-format off
constexpr bool HAS_BLOCK_SCALES = {{#if (or (eq target "sm_120") (eq target "sm_121"))}}true{{else}}false{{/if}};
// clang-format on
constexpr uint32 SCALE_OF_ONE = 127;

// One instruction of eight columns. With selectors of zero, the first lane of a quad gives its
// column's scale.
template <bool B_IS_FP4>
WS_INLINE void multiply_scaled(float* four, const uint32* a, const uint32* b, uint32 b_scale) {
  // clang-format off
  {{#each [["!B_IS_FP4", "e4m3"], ["B_IS_FP4", "e2m1"]]}}
  if constexpr ({{this.[0]}})
    asm volatile(
        "mma.sync.aligned.kind::mxf8f6f4.block_scale.scale_vec::1X.m16n8k32.row.col.f32.e4m3.{{this.[1]}}.f32.ue8m0"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3}, %10, {0, 0}, %11, {0, 0};"
        : {{operands "+f" "four" 4}}
        : {{operands "r" "a" 4}}, "r"(b[0]), "r"(b[1]), "r"(SCALE_OF_ONE), "r"(b_scale));
  {{/each}}
  // clang-format on
}

// d += a times b transposed, as two instructions of eight columns.
template <class T>
WS_INLINE void multiply(Accumulators& d, const Operand<T>& a, const Operand<T>& b) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float* const four = d + 4 * half;
    // Where there is a block-scaled instruction, the plain one for FP8 runs at half its rate.
    if constexpr (HAS_BLOCK_SCALES && is_fp8<T>)
      multiply_scaled<false>(four, a.words, b.words + 2 * half, SCALE_OF_ONE);
    // clang-format off
    {{#each [["e4m3fn", "k32.row.col.f32.e4m3.e4m3"], ["bf16", "k16.row.col.f32.bf16.bf16"], ["fp16", "k16.row.col.f32.f16.f16"]]}}
    if constexpr (is_same<T, {{this.[0]}}> && !(HAS_BLOCK_SCALES && is_fp8<T>))
      asm volatile(
          "mma.sync.aligned.m16n8{{this.[1]}}"
          ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
          : {{operands "+f" "four" 4}}
          : {{operands "r" "a.words" 4}}, "r"(b.words[2 * half]), "r"(b.words[2 * half + 1]));
    {{/each}}
    // clang-format on
  }
}

// The weights of one block-scaled instruction: e2m1 codes in bits 2 to 5 of each byte, and the e8m0
// scale of the lane's row in each half.
struct Block {
  uint32 words[4], scales[2];

  // Which of a stage's two packed atoms has a slice.
  static WS_INLINE int half_for(int slice) { return slice / 2; }

  // A lane needs four neighbouring codes, which lie in two lanes' pairs.
  template <class Atom>
  static WS_INLINE Block of(const Atom& codes, int slice) {
    const int lane = lane_index(), first = lane - lane % 4 + lane % 2 * 2, block = slice % 2;
    Block own;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto two_codes = [&](int owner) {
        const uint32 word = codes.lanes[owner].at[2 * block + i % 2];
        const uint32 bits =
            lane % 4 < 2 ? Atom::spread_pair(word, i / 2) : Atom::spread_pair(word, 2 + i / 2);
        return (bits >> 4 & 0x1c001c) | (bits >> 10 & 0x200020);
      };
      own.words[i] = pick_bytes(two_codes(first), two_codes(first + 1), 0x6420);
      own.scales[i / 2] = codes.scale(lane / 4 + i / 2 * 8, block);
    }
    return own;
  }
};

template <class T>
WS_INLINE void multiply(Accumulators& d, const Operand<T>& a, const Block& b) {
#pragma unroll
  for (int half = 0; half < 2; ++half)
    multiply_scaled<true>(d + 4 * half, a.words, b.words + 2 * half, b.scales[half]);
}

}  // namespace atom

// Copies land by themselves, so any number of stages can be on their way.
constexpr int MIN_STAGES = 2;
constexpr int MAX_STAGES = 6;
// The next copies start once the tensor cores have work, and a few at a time, as a burst of them
// would hold up the reads of shared memory.
constexpr int FIRST_LOADING_SLICE = 1;
constexpr int LOADING_SLICES = 3;

// One 16-byte vector on its way to shared memory.
struct Transfer {
  WS_INLINE void start(void* shared, const void* global, int bytes) {
    copy_vector_async(shared_address(shared), global, bytes);
  }

  WS_INLINE void land(void*) const {}

  // Closes a stage's group of transfers.
  static WS_INLINE void commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

  // Waits for this thread's groups, but for the newest LATER.
  template <int LATER>
  static WS_INLINE void await() {
    asm volatile("cp.async.wait_group %0;" ::"n"(LATER) : "memory");
  }
};
