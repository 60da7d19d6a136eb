// The instructions that only users' kernels need. amd.cuh has the same interface.
#pragma once
#include "include/nvidia.cuh"

namespace vendor {

// Unlike those of include/nvidia.cuh, the compiler knows that these never change, and so works out
// what follows from them only once.
#ifdef __CUDACC_RTC__
WS_INLINE uint32 thread() { return threadIdx.x; }
WS_INLINE uint32 block(int axis) {
  return axis == 0 ? blockIdx.x : axis == 1 ? blockIdx.y : blockIdx.z;
}
#else
WS_INLINE uint32 thread() { return thread_index(); }
WS_INLINE uint32 block(int axis) { return block_index(axis); }
#endif

// clang-format off
{{#each [["exp2", "ex2.approx.ftz.f32"], ["log2", "lg2.approx.f32"], ["rsqrt", "rsqrt.approx.f32"],
         ["floor", "cvt.rmi.f32.f32"], ["ceil", "cvt.rpi.f32.f32"], ["rint", "cvt.rni.f32.f32"]]}}
WS_INLINE float {{this.[0]}}(float x) {
  asm("{{this.[1]}} %0, %0;" : "+f"(x));
  return x;
}
{{/each}}
// clang-format on

// The other value, if one is NaN.
WS_INLINE float min_of(float a, float b) {
  asm("min.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// Predicated accesses of global memory. A branch around each would leave the compiler with many
// small blocks, which takes it long and keeps it from starting loads together.
#define WS_IF(operand, instruction) \
  "{ .reg .pred p; setp.ne.b32 p, " operand ", 0; @p " instruction "; }"

template <class Bits>
WS_INLINE void load_if(bool is_wanted, const Bits* from, Bits& bits) {
  using Words = Vector<uint32, ceil_div(sizeof(Bits), 4)>;
  const int wanted = is_wanted;
  if constexpr (sizeof(Bits) < 4) {
    uint32 word = bits;
    if constexpr (sizeof(Bits) == 1)
      asm volatile(WS_IF("%2", "ld.global.u8 %0, [%1]")
                   : "+r"(word)
                   : "l"(from), "r"(wanted)
                   : "memory");
    else
      asm volatile(WS_IF("%2", "ld.global.u16 %0, [%1]")
                   : "+r"(word)
                   : "l"(from), "r"(wanted)
                   : "memory");
    bits = word;
  } else {
    Words words = bit_cast<Words>(bits);
    uint32* const w = words.at;
    if constexpr (sizeof(Bits) == 4)
      asm volatile(WS_IF("%2", "ld.global.b32 %0, [%1]")
                   : "+r"(w[0])
                   : "l"(from), "r"(wanted)
                   : "memory");
    else if constexpr (sizeof(Bits) == 8)
      asm volatile(WS_IF("%3", "ld.global.v2.b32 {%0, %1}, [%2]")
                   : "+r"(w[0]), "+r"(w[1])
                   : "l"(from), "r"(wanted)
                   : "memory");
    else
      asm volatile(WS_IF("%5", "ld.global.v4.b32 {%0, %1, %2, %3}, [%4]")
                   : "+r"(w[0]), "+r"(w[1]), "+r"(w[2]), "+r"(w[3])
                   : "l"(from), "r"(wanted)
                   : "memory");
    bits = bit_cast<Bits>(words);
  }
}

template <class Bits>
WS_INLINE void store_if(bool is_wanted, Bits* to, const Bits& bits) {
  const int wanted = is_wanted;
  if constexpr (sizeof(Bits) == 1) {
    asm volatile(WS_IF("%0", "st.global.u8 [%1], %2")::"r"(wanted), "l"(to), "r"(uint32{bits})
                 : "memory");
  } else if constexpr (sizeof(Bits) == 2) {
    asm volatile(WS_IF("%0", "st.global.u16 [%1], %2")::"r"(wanted), "l"(to), "r"(uint32{bits})
                 : "memory");
  } else {
    const auto words = bit_cast<Vector<uint32, sizeof(Bits) / 4>>(bits);
    const uint32* const w = words.at;
    if constexpr (sizeof(Bits) == 4)
      asm volatile(WS_IF("%0", "st.global.b32 [%1], %2")::"r"(wanted), "l"(to), "r"(w[0])
                   : "memory");
    else if constexpr (sizeof(Bits) == 8)
      asm volatile(WS_IF("%0", "st.global.v2.b32 [%1], {%2, %3}")::"r"(wanted), "l"(to), "r"(w[0]),
                   "r"(w[1])
                   : "memory");
    else
      asm volatile(WS_IF("%0", "st.global.v4.b32 [%1], {%2, %3, %4, %5}")::"r"(wanted), "l"(to),
                   "r"(w[0]), "r"(w[1]), "r"(w[2]), "r"(w[3])
                   : "memory");
  }
}
#undef WS_IF

// Four matrices of 8 by 8 elements of 16 bits. Lane 8i + r gives the address of row r of matrix i.
template <bool IS_TRANSPOSED>
WS_INLINE Vector<uint32, 4> load_matrices(const void* row) {
  Vector<uint32, 4> words;
#define WS_LOAD(form)                                                                       \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];"   \
               : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3]) \
               : "r"(shared_address(row))                                                   \
               : "memory")
  if constexpr (IS_TRANSPOSED)
    WS_LOAD(".trans");
  else
    WS_LOAD("");
#undef WS_LOAD
  return words;
}

// Gives the count before. Whoever gets a count also sees what those before it have done.
WS_INLINE uint32 count_in_block(uint32* shared) {
  uint32 before;
  asm volatile("atom.acq_rel.cta.shared.add.u32 %0, [%1], 1;"
               : "=r"(before)
               : "r"(shared_address(shared))
               : "memory");
  return before;
}

}  // namespace vendor
