// Hopper's warpgroup matrix instruction, in each width that is a power of two from 16 up. The
// registers lie as include/wgmma.cuh describes.
#pragma once
#include "include/tma.cuh"

namespace warpgroup {

constexpr int ROWS = 64, K_BYTES = 32, WIDEST = 256;

// Of an operand in the 128-byte swizzle. Its groups of eight rows lie 1024 bytes apart. Only one
// whose K runs down the rows uses the distance between its panels.
WS_INLINE uint64 descriptor(uint32 sixteenths, uint32 panel_pitch) {
  return (sixteenths + (panel_pitch / 16 << 16)) | (1024ull / 16) << 32 | 1ull << 62;
}

// An empty batch would still queue for the tensor cores.
WS_INLINE void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all batches but the newest LATER.
template <int LATER>
WS_INLINE void retire() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LATER) : "memory");
}

template <int WIDTH>
struct Instruction;

// Only the 16-bit forms can transpose.
#define WS_FOR_EACH_TYPE(form)         \
  if constexpr (is_same<T, bf16>)      \
    form("k16.f32.bf16.bf16", true);   \
  else if constexpr (is_same<T, fp16>) \
    form("k16.f32.f16.f16", true);     \
  else                                 \
    form("k32.f32.e4m3.e4m3", false)
#define WS_IF_true(text) text
#define WS_IF_false(text)

// clang-format off
{{#each [8, 16, 32, 64, 128]}}
template <>
struct Instruction<{{mul this 2}}> {
  // Naming `d` keeps earlier writes of it above this, and later reads below the wait.
  static WS_INLINE void fence(float* d) {
    asm volatile("wgmma.fence.sync.aligned;" : {{operands "+f" "d" this}} :: "memory");
  }
  static WS_INLINE void await(float* d) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" : {{operands "+f" "d" this}} :: "memory");
  }

#define WS_FORM(types, transposes) \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %{{add this 2}}, 0; wgmma.mma_async.sync.aligned.m64n{{mul this 2}}" types \
               " { {{placeholders 0 this}} }, {{placeholders this 2}}, p, 1, 1" WS_IF_##transposes(", {{placeholders (add this 3) 2}}") "; }" \
               : {{operands "+f" "d" this}} : "l"(a), "l"(b), "r"(accumulates), "n"(int{A_DOWN}), "n"(int{B_DOWN}) : "memory")
  template <class T, bool A_DOWN, bool B_DOWN>
  static WS_INLINE void multiply(float* d, uint64 a, uint64 b, int accumulates) { WS_FOR_EACH_TYPE(WS_FORM); }
#undef WS_FORM

#define WS_FORM(types, transposes) \
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %{{add this 5}}, 0; wgmma.mma_async.sync.aligned.m64n{{mul this 2}}" types \
               " { {{placeholders 0 this}} }, { {{placeholders this 4}} }, %{{add this 4}}, p, 1, 1" WS_IF_##transposes(", %{{add this 6}}") "; }" \
               : {{operands "+f" "d" this}} : {{operands "r" "a" 4}}, "l"(b), "r"(accumulates), "n"(int{B_DOWN}) : "memory")
  template <class T, bool, bool B_DOWN>
  static WS_INLINE void multiply(float* d, const uint32* a, uint64 b, int accumulates) { WS_FOR_EACH_TYPE(WS_FORM); }
#undef WS_FORM
};
{{/each}}
// clang-format on
#undef WS_FOR_EACH_TYPE
#undef WS_IF_true
#undef WS_IF_false

}  // namespace warpgroup
