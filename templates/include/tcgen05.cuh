// Blackwell's tensor cores and their tensor memory, from the PTX ISA's "TensorCore 5th Generation
// Family Instructions". One instruction to a wrapper; a product is 128 rows by MMA_N columns.
#pragma once
#include "include/tma.cuh"

namespace tcgen05 {

constexpr int ROWS = 128;
constexpr int MMA_K_BYTES = 32;
// clang-format off
constexpr int COLUMNS = {{MMA_N}};
using Element = {{DTYPE}};
// clang-format on

// Tensor memory has 128 lanes of 512 fp32 columns. An address is its lane << 16 | its column.
WS_INLINE uint32 address(uint32 base, int lane, int column) { return base + (lane << 16) + column; }

// A whole warp calls these three. The count is a power of two from 32 to 512.
template <int COUNT>
WS_INLINE void allocate(uint32& base) {
  asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], %1;" ::"r"(
                   shared_address(&base)),
               "n"(COUNT)
               : "memory");
}

WS_INLINE void stop_allocating() {
  asm volatile("tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;" ::: "memory");
}

template <int COUNT>
WS_INLINE void release(uint32 base) {
  asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, %1;" ::"r"(base), "n"(COUNT)
               : "memory");
}

// These order the asynchronous instructions around a barrier between threads.
WS_INLINE void before_sync() { asm volatile("tcgen05.fence::before_thread_sync;" ::: "memory"); }
WS_INLINE void after_sync() { asm volatile("tcgen05.fence::after_thread_sync;" ::: "memory"); }

// Rows of 128 bytes along K in the 128-byte swizzle, from a 1024-byte boundary plus an offset along
// K. Bits 0-13: the address in 16 bytes. Bits 32-45: the distance between groups of eight rows.
// Bits 46-48: always 1. Bits 61-63: the swizzle.
WS_INLINE uint64 operand(const void* shared) {
  return (shared_address(shared) & 0x3ffff) / 16 | (1024ull / 16) << 32 | 1ull << 46 | 2ull << 61;
}

// Bits 4-5: the accumulators are fp32. Bits 7-9 and 10-12: the operands' format, in which fp16 and
// e4m3 are each 0 of their kind. Bits 17-22: columns / 8. Bits 24-28: rows / 16.
constexpr uint32 FORMAT = is_same<Element, bf16>;
constexpr uint32 INSTRUCTION =
    1 << 4 | FORMAT << 7 | FORMAT << 10 | COLUMNS / 8 << 17 | ROWS / 16 << 24;

// One thread starts accumulators = a times b transposed, plus accumulators if `accumulate`.
WS_INLINE void multiply(uint32 acc, uint64 a, uint64 b, bool accumulate) {
  // clang-format off
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %4, 0;"
      " tcgen05.mma.cta_group::1.kind::{{#if (eq DTYPE "e4m3fn")}}f8f6f4{{else}}f16{{/if}} [%0], %1, %2, %3, p; }"
      :: "r"(acc), "l"(a), "l"(b), "r"(INSTRUCTION), "r"(static_cast<int>(accumulate))
      : "memory");
  // clang-format on
}

// The scales of 128 rows, each a word whose bytes are for four blocks of 32 terms.
struct alignas(128) ScalePanel {
  uint32 words[32][4];

  WS_INLINE uint32& of(int row) { return words[row % 32][row / 32]; }
};

// One thread starts a copy to four columns of each 32 lanes. Its later products wait for it.
// The descriptor has no swizzle, and 128 bytes between groups of eight rows.
WS_INLINE void copy_scales(uint32 to, const ScalePanel& panel) {
  const uint64 from = (shared_address(&panel) & 0x3ffff) / 16 | (128ull / 16) << 32 | 1ull << 46;
  asm volatile("tcgen05.cp.cta_group::1.32x128b.warpx4 [%0], %1;" ::"r"(to), "l"(from) : "memory");
}

// `multiply` for e4m3 times e2m1, with each row's scale from byte `block` of its word.
// Bits 4-5 and 29-30: that byte, for b and a. Bits 10-12: 5 is e2m1. Bit 23: scales are e8m0.
WS_INLINE void multiply_scaled(uint32 acc, uint64 a, uint64 b, uint32 a_scales, uint32 b_scales,
                               uint32 block, bool accumulate) {
  const uint32 instruction =
      block << 4 | 5 << 10 | COLUMNS / 8 << 17 | 1 << 23 | ROWS / 16 << 24 | block << 29;
  // clang-format off
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %4, 0;"
      " tcgen05.mma.cta_group::1.kind::mxf8f6f4.block_scale [%0], %1, %2, %3, [%5], [%6], p; }"
      :: "r"(acc), "l"(a), "l"(b), "r"(instruction), "r"(static_cast<int>(accumulate)),
         "r"(a_scales), "r"(b_scales)
      : "memory");
  // clang-format on
}

// Arrives at `done` once the products that this thread has started are complete.
WS_INLINE void commit(Barrier& done) {
  asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];" ::"r"(
                   shared_address(&done))
               : "memory");
}

constexpr int LOAD_COLUMNS = 16;

// clang-format off

// Starts reading consecutive columns: lane l gets those of the tensor-memory lane l after `from`'s.
// Warp w of a warpgroup may read only lanes 32 w to 32 w + 31.
WS_INLINE void load(float (&d)[LOAD_COLUMNS], uint32 from) {
  asm volatile("tcgen05.ld.sync.aligned.32x32b.x16.b32 { {{placeholders 0 16}} }, [%16];"
               : {{operands "=f" "d" 16}} : "r"(from) : "memory");
}

// Naming `d` keeps its readers below the wait.
WS_INLINE void await_loads(float (&d)[LOAD_COLUMNS]) {
  asm volatile("tcgen05.wait::ld.sync.aligned;" : {{operands "+f" "d" 16}} :: "memory");
}

// clang-format on

}  // namespace tcgen05
