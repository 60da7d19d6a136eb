// Blackwell's tensor cores and their tensor memory, from the PTX ISA's "TensorCore 5th Generation
// Family Instructions". One instruction to a wrapper; a product is 128 rows of each block by MMA_N
// columns.
#pragma once
#include "include/tma.cuh"

// clang-format off
// In a pair, the first block issues for both. Each has its own rows, and half of the columns' operand.
#define WS_CTA_GROUP "cta_group::{{#if (eq PAIR "share_b")}}2{{else}}1{{/if}}"

namespace tcgen05 {

constexpr int BLOCKS = {{#if (eq PAIR "share_b")}}2{{else}}1{{/if}};
constexpr int COLUMNS = {{MMA_N}};
using Element = {{DTYPE}};
// clang-format on
constexpr int ROWS = 128;
constexpr int MMA_K_BYTES = 32;

// Tensor memory has 128 lanes of 512 fp32 columns. An address is its lane << 16 | its column.
constexpr int MEMORY_COLUMNS = 512;
WS_INLINE uint32 address(uint32 base, int lane, int column) { return base + (lane << 16) + column; }

// A whole warp of each block calls these three. A block has its SM to itself, and so takes all.
WS_INLINE void allocate(uint32& base) {
  asm volatile("tcgen05.alloc." WS_CTA_GROUP
               ".sync.aligned.shared::cta.b32 [%0], %1;" ::"r"(shared_address(&base)),
               "n"(MEMORY_COLUMNS)
               : "memory");
}

WS_INLINE void stop_allocating() {
  asm volatile("tcgen05.relinquish_alloc_permit." WS_CTA_GROUP ".sync.aligned;" ::: "memory");
}

WS_INLINE void release(uint32 base) {
  asm volatile("tcgen05.dealloc." WS_CTA_GROUP ".sync.aligned.b32 %0, %1;" ::"r"(base),
               "n"(MEMORY_COLUMNS)
               : "memory");
}

// These order the asynchronous instructions around a barrier between threads.
WS_INLINE void before_sync() { asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory"); }
WS_INLINE void after_sync() { asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory"); }

// A descriptor counts in 16 bytes. Bits 0-13: the address. Bits 32-45: the distance between groups
// of eight rows. Bits 46-48: always 1.
WS_INLINE uint64 describe(const void* shared, uint64 group_pitch) {
  return (shared_address(shared) & 0x3ffff) / 16 | group_pitch / 16 << 32 | 1ull << 46;
}

// Rows of 128 bytes along K, from a 1024-byte boundary plus an offset along K. Bits 61-63: 2 is the
// 128-byte swizzle.
WS_INLINE uint64 operand(const void* shared) { return describe(shared, 1024) | 2ull << 61; }

// Core matrices, of eight rows by 16 bytes, with no swizzle. Bits 16-29: the distance between
// neighbours along K.
WS_INLINE uint64 operand_of_cores(const void* shared, int group_pitch) {
  return describe(shared, group_pitch) | 128 / 16 << 16;
}

// Of the instruction's descriptor. Bits 17-22: columns / 8. Bits 24-28: rows / 16.
constexpr uint32 SHAPE = COLUMNS / 8 << 17 | BLOCKS * ROWS / 16 << 24;

// One thread starts accumulators = a times b transposed, plus accumulators if `accumulate`.
// Bits 4-5: they are fp32. Bits 7-9 and 10-12: the operands' format, in which fp16 and e4m3 are
// each 0 of their kind.
WS_INLINE void multiply(uint32 acc, uint64 a, uint64 b, bool accumulate) {
  constexpr uint32 FORMAT = is_same<Element, bf16>;
  // clang-format off
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %4, 0;"
      " tcgen05.mma." WS_CTA_GROUP ".kind::{{#if (eq DTYPE "e4m3fn")}}f8f6f4{{else}}f16{{/if}} [%0], %1, %2, %3, p; }"
      :: "r"(acc), "l"(a), "l"(b), "r"(SHAPE | 1 << 4 | FORMAT << 7 | FORMAT << 10), "r"(static_cast<int>(accumulate))
      : "memory");
  // clang-format on
}

// A word of scales for each of 128 rows. Row r has word r / 32 of line r % 32.
struct alignas(128) ScalePanel {
  // Those of tensor memory that it takes.
  static constexpr int COLUMNS = 4;
  Vector<uint32, COLUMNS> lines[32];
};

// One thread starts each block's copy of its own panel, to each 32 lanes. It keeps its place among
// the thread's products.
WS_INLINE void copy_scales(uint32 to, const ScalePanel& panel) {
  asm volatile("tcgen05.cp." WS_CTA_GROUP ".32x128b.warpx4 [%0], %1;" ::"r"(to),
               "l"(describe(&panel, 128))
               : "memory");
}

// An operand of a block-scaled product.
struct Scaled {
  uint64 descriptor;
  // Its panels in tensor memory.
  uint32 scales;
  // Whether it is e2m1, with 16 codes in the first half of each 16 bytes, and not e4m3.
  bool is_padded_fp4;
};

// `multiply` for 32 terms, with each row's e8m0 scale from one `byte` of its word. Bits 4-5 and
// 29-30: that byte, for b and a. Format 5 is e2m1. Bit 23: scales are e8m0.
WS_INLINE void multiply_mx(uint32 acc, const Scaled& a, const Scaled& b, uint32 byte,
                           bool accumulate) {
  const uint32 formats = 5 * a.is_padded_fp4 << 7 | 5 * b.is_padded_fp4 << 10;
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %4, 0;"
      " tcgen05.mma." WS_CTA_GROUP
      ".kind::mxf8f6f4.block_scale [%0], %1, %2, %3, [%5], [%6], p; }" ::"r"(acc),
      "l"(a.descriptor), "l"(b.descriptor), "r"(SHAPE | formats | 1 << 23 | byte << 4 | byte << 29),
      "r"(static_cast<int>(accumulate)), "r"(a.scales), "r"(b.scales)
      : "memory");
}

// The same for 64 terms of e2m1 without padding, which is format 1 here. A row's word is four e4m3
// scales. The PTX of sm_103 has only the newer name for that, and CUDA 12.8 only the older.
WS_INLINE void multiply_nvfp4(uint32 acc, const Scaled& a, const Scaled& b, bool accumulate) {
  // clang-format off
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %4, 0;"
      " tcgen05.mma." WS_CTA_GROUP ".kind::mxf4nvf4.block_scale.{{#if (eq target "sm_103")}}block16{{else}}scale_vec::4X{{/if}} [%0], %1, %2, %3, [%5], [%6], p; }"
      :: "r"(acc), "l"(a.descriptor), "l"(b.descriptor), "r"(SHAPE | 1 << 7 | 1 << 10),
         "r"(static_cast<int>(accumulate)), "r"(a.scales), "r"(b.scales)
      : "memory");
  // clang-format on
}

// Arrives at each block's `done` once the products that this thread has started are complete.
WS_INLINE void commit(Barrier& done) {
  if constexpr (BLOCKS == 2)
    asm volatile(
        "tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64"
        " [%0], %1;" ::"r"(shared_address(&done)),
        "h"(uint16{0b11})
        : "memory");
  else
    asm volatile(
        "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(
            shared_address(&done))
        : "memory");
}

// clang-format off
{{#each [8, 16]}}

// Starts reading consecutive columns: lane l gets those of the tensor-memory lane l after `from`'s.
// Warp w of a warpgroup may read only lanes 32 w to 32 w + 31.
WS_INLINE void load(float (&d)[{{this}}], uint32 from) {
  asm volatile("tcgen05.ld.sync.aligned.32x32b.x{{this}}.b32 { {{placeholders 0 this}} }, [%{{this}}];"
               : {{operands "=f" "d" this}} : "r"(from) : "memory");
}

// Naming `d` keeps its readers below the wait.
WS_INLINE void await_loads(float (&d)[{{this}}]) {
  asm volatile("tcgen05.wait::ld.sync.aligned;" : {{operands "+f" "d" this}} :: "memory");
}
{{/each}}
// clang-format on

}  // namespace tcgen05
