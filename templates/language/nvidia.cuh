// The instructions that only users' kernels need. amd.cuh has the same interface.
#pragma once
#include "include/nvidia.cuh"

namespace vendor {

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

// Four matrices of 8 by 8 elements of 16 bits. Lane 8i + r gives the address of row r of matrix i.
template <bool IS_TRANSPOSED>
WS_INLINE Vector<uint32, 4> load_matrices(const void* row) {
  Vector<uint32, 4> words;
#define WS_LOAD(form)                                                                            \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];"        \
               : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])      \
               : "r"(shared_address(row))                                                        \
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
  asm volatile("atom.acq_rel.cta.shared.add.u32 %0, [%1], 1;" : "=r"(before) : "r"(shared_address(shared)) : "memory");
  return before;
}

}  // namespace vendor
