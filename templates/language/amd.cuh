// The instructions that only users' kernels need. nvidia.cuh has the same interface.
#pragma once
#include "include/amd.cuh"

namespace vendor {

WS_INLINE uint32 thread() { return thread_index(); }
WS_INLINE uint32 block(int axis) { return block_index(axis); }

WS_INLINE float exp2(float x) { return __builtin_amdgcn_exp2f(x); }
WS_INLINE float log2(float x) { return __builtin_log2f(x); }
WS_INLINE float floor(float x) { return __builtin_floorf(x); }
WS_INLINE float ceil(float x) { return __builtin_ceilf(x); }
WS_INLINE float rint(float x) { return __builtin_rintf(x); }
WS_INLINE float min_of(float a, float b) { return __builtin_fminf(a, b); }

// The instruction takes a subnormal number for zero.
WS_INLINE float rsqrt(float x) {
  const float scale = x < 0x1p-126f ? 0x1p12f : 1.0f;
  return scale * __builtin_amdgcn_rsqf(x * scale * scale);
}

template <class Bits>
WS_INLINE void load_if(bool is_wanted, const Bits* from, Bits& bits) {
  if (is_wanted) bits = *from;
}

template <class Bits>
WS_INLINE void store_if(bool is_wanted, Bits* to, const Bits& bits) {
  if (is_wanted) *to = bits;
}

}  // namespace vendor
