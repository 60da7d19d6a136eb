// Hopper's warpgroup matrix instruction, 64 rows by the template's MMA_N columns. With several
// ROW_STEPS it also comes in each multiple of MMA_N / ROW_STEPS below that.
#pragma once
#include "include/nvidia.cuh"

namespace wgmma {

constexpr int ROWS = 64;
constexpr int COLUMNS = {{MMA_N}};
constexpr int MMA_K_BYTES = 32;

// Thread t holds, in d[4j + 2h + e], row 16 (t / 32) + 8h + (t % 32) / 4 and column
// 8j + 2 (t % 4) + e.
template <int WIDTH>
using AccumulatorsOf = float[WIDTH / 2];
using Accumulators = AccumulatorsOf<COLUMNS>;

// An operand in shared memory: rows of 128 bytes along K, in the 128-byte swizzle.
struct Operand {
  uint32 sixteenths;

  // `tile` is aligned to 1024 bytes, the swizzle's period.
  static WS_INLINE Operand at(const void* tile) { return {(shared_address(tile) & 0x3ffff) / 16}; }

  WS_INLINE Operand operator+(uint32 bytes) const { return {sixteenths + bytes / 16}; }

  // Bits 0-13: the address. Bits 32-45: the distance between groups of eight rows, in the same
  // unit. Bits 62-63: the swizzle. The leading offset is not used by this layout.
  WS_INLINE uint64 descriptor() const { return sixteenths | (1024ull / 16) << 32 | 1ull << 62; }
};

// Comes before the first instruction of a batch.
WS_INLINE void fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
WS_INLINE void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for every committed batch but the newest.
WS_INLINE void await_older() { asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory"); }

// clang-format off
{{#each (range ROW_STEPS)}}
{{#with (mul (add this 1) (div ../MMA_N ../ROW_STEPS)) as |width|}}

// Waits for all committed batches but the newest LATER. Naming `d` keeps its readers below this.
template <int LATER = 0>
WS_INLINE void await(AccumulatorsOf<{{width}}>& d) {
  asm volatile("wgmma.wait_group.sync.aligned %{{div width 2}};"
               : {{operands "+f" "d" (div width 2)}} : "n"(LATER) : "memory");
}

// Starts d = a times b transposed, plus d if `accumulate`.
WS_INLINE void multiply(AccumulatorsOf<{{width}}>& d, Operand a, Operand b, bool accumulate) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %{{add (div width 2) 2}}, 0;"
      " wgmma.mma_async.sync.aligned.m64n{{width}}"
      {{#if (eq @root.DTYPE "e4m3fn")}} "k32.f32.e4m3.e4m3" {{/if}}
      {{#if (eq @root.DTYPE "bf16")}} "k16.f32.bf16.bf16" {{/if}}
      {{#if (eq @root.DTYPE "fp16")}} "k16.f32.f16.f16" {{/if}}
      " { {{placeholders 0 (div width 2)}} }, {{placeholders (div width 2) 2}}, p, 1, 1"
      // Only the 16-bit forms can transpose, and must be told not to.
      {{#if (ne @root.DTYPE "e4m3fn")}} ", 0, 0" {{/if}}
      "; }"
      : {{operands "+f" "d" (div width 2)}}
      : "l"(a.descriptor()), "l"(b.descriptor()), "r"(static_cast<int>(accumulate))
      : "memory");
}

// The same for an `a` in registers. Thread t holds, in a[2j + h], the row that it has in d with that
// h, and four bytes of terms from byte 16j + 4 (t % 4) on.
WS_INLINE void multiply(AccumulatorsOf<{{width}}>& d, const uint32 (&a)[4], Operand b,
                        bool accumulate = true) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %{{add (div width 2) 5}}, 0;"
      " wgmma.mma_async.sync.aligned.m64n{{width}}"
      {{#if (eq @root.DTYPE "e4m3fn")}} "k32.f32.e4m3.e4m3" {{/if}}
      {{#if (eq @root.DTYPE "bf16")}} "k16.f32.bf16.bf16" {{/if}}
      {{#if (eq @root.DTYPE "fp16")}} "k16.f32.f16.f16" {{/if}}
      " { {{placeholders 0 (div width 2)}} }, { {{placeholders (div width 2) 4}} },"
      " %{{add (div width 2) 4}}, p, 1, 1"
      {{#if (ne @root.DTYPE "e4m3fn")}} ", 0" {{/if}}
      "; }"
      : {{operands "+f" "d" (div width 2)}}
      : {{operands "r" "a" 4}}, "l"(b.descriptor()), "r"(static_cast<int>(accumulate))
      : "memory");
}

{{/with}}
{{/each}}
// clang-format on

}  // namespace wgmma
