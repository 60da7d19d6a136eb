// What every CDNA kernel needs: indices, wave exchanges, arithmetic and conversions. The names and
// their meanings are those of nvidia.cuh; a "warp" here is a wave of 64 lanes.
#pragma once
#include "include/types.cuh"

constexpr int WARP_SIZE = 64;
using LaneMask = uint64;
// The XCDs of a whole MI300X or MI355X.
constexpr int CHIPLETS = 8;

// CDNA3 has its own FP8, which has no negative zero and half the range.
#ifdef __gfx942__
using NativeFp8 = e4m3fnuz;
#else
using NativeFp8 = e4m3fn;
#endif

// ---- Indices

WS_INLINE int thread_index() { return __builtin_amdgcn_workitem_id_x(); }
WS_INLINE int block_index() { return __builtin_amdgcn_workgroup_id_x(); }
WS_INLINE int block_index(int axis) {
  return axis == 0   ? block_index()
         : axis == 1 ? __builtin_amdgcn_workgroup_id_y()
                     : __builtin_amdgcn_workgroup_id_z();
}
// The hidden arguments start with the counts (LLVM's AMDGPU guide, "Code Object V5 Metadata"). The
// builtins for the grid's size would read the dispatch packet, which lies in uncached memory.
WS_INLINE int block_count(int axis = 0) {
  using Counts = const __attribute__((address_space(4))) uint32*;
  return ((Counts)__builtin_amdgcn_implicitarg_ptr())[axis];
}
WS_INLINE int lane_index() { return thread_index() % WARP_SIZE; }

// There is no prefetch instruction.
WS_INLINE void prefetch(const void*) {}
WS_INLINE void prefetch_far(const void*) {}

WS_INLINE uint32 opaque(uint32 value) { return value; }
WS_INLINE int64 opaque_wide(int64 value) { return value; }
WS_INLINE int fresh(int value) { return value; }

template <class T>
WS_INLINE T* opaque(T* pointer) {
  return pointer;
}

// ---- Ordering. The barriers themselves order no memory, so each stands between two fences.

WS_INLINE void sync_warp() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

WS_INLINE void sync_block() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

// A release covers only its own wave's writes. So each wave calls this before the barrier after
// which one thread releases for the block.
WS_INLINE void await_own_writes() {
  // The vector memory counter reaches zero, and the others may be anything.
  __builtin_amdgcn_s_waitcnt(0x0f70);
}

WS_INLINE void discard_line(const void*) {}

// Only a hint, which has not been timed here.
WS_INLINE Vector<uint32, 4> load_streaming(const Vector<uint32, 4>* global) { return *global; }

namespace ws {

// Kernels of one stream never overlap here.
WS_INLINE void pdl_wait() {}
WS_INLINE void pdl_launch_dependents() {}

WS_INLINE void atomic_increment(int* counter) {
  __hip_atomic_fetch_add(counter, 1, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}

// The fence only starts the cache's write-back, and the compilers of ROCm 6 and 7 may not wait for
// it.
WS_INLINE void atomic_increment_release(int* counter) {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "agent");
  await_own_writes();
  atomic_increment(counter);
}

// Invalidations of the cache queue behind each other, so polls make none.
WS_INLINE int poll_counter(const int* counter) {
  return __hip_atomic_load(counter, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_AGENT);
}
WS_INLINE void acquire_polled() { __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "agent"); }

WS_INLINE int load_acquire_gpu(const int* counter) {
  return __hip_atomic_load(counter, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_AGENT);
}

WS_INLINE void atomic_increment_shared(int* counter) {
  __hip_atomic_fetch_add(counter, 1, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_WORKGROUP);
}

}  // namespace ws

// ---- Exchanges within a wave. All its lanes take part.

namespace ws {

template <class T>
WS_INLINE T shuffle(T value, int lane) {
  // The instruction takes the lane as a byte address.
  return bit_cast<T>(
      __builtin_amdgcn_ds_bpermute((lane & (WARP_SIZE - 1)) * 4, bit_cast<int>(value)));
}

template <class T>
WS_INLINE T shuffle_xor(T value, int mask) {
  return shuffle(value, lane_index() ^ mask);
}

WS_INLINE LaneMask ballot(bool condition) { return __builtin_amdgcn_ballot_w64(condition); }
WS_INLINE int popcount(LaneMask lanes) { return __builtin_popcountll(lanes); }

}  // namespace ws

WS_INLINE uint32 warp_max(uint32 value) {
#pragma unroll
  for (int mask = 1; mask < WARP_SIZE; mask *= 2) {
    const uint32 other = ws::shuffle_xor(value, mask);
    value = other > value ? other : value;
  }
  return value;
}

// ---- Arithmetic

WS_INLINE float max_of(float a, float b) { return __builtin_fmaxf(a, b); }

WS_INLINE float magnitude(float x) { return __builtin_fabsf(x); }

WS_INLINE float exponential(float x) { return __builtin_amdgcn_exp2f(x * 1.4426950408889634f); }

WS_INLINE float reciprocal(float x) { return __builtin_amdgcn_rcpf(x); }

WS_INLINE float square_root(float x) { return __builtin_sqrtf(x); }

WS_INLINE float logarithm(float x) { return __builtin_logf(x); }

namespace ws {

WS_INLINE float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }

}  // namespace ws

WS_INLINE uint32 pick_bytes(uint32 low, uint32 high, uint32 choice) {
  uint32 picked = 0;
  for (int i = 0; i < 4; ++i)
    picked |= ((uint64{high} << 32 | low) >> 8 * (choice >> 4 * i & 7) & 0xff) << 8 * i;
  return picked;
}
WS_INLINE uint32 byte_of(uint32 word, int index) { return word >> 8 * index & 0xff; }
WS_INLINE uint32 and_or(uint32 a, uint32 b, uint32 c) { return (a & b) | c; }
WS_INLINE uint32 half_twice(uint32 word, int index) {
  return (word >> 16 * index & 0xffff) * 0x10001;
}

// There is no such instruction, and this cuts off instead of rounding: the products must be exact.
WS_INLINE uint32 multiply_pairs(uint32 a, uint32 b) {
  const float low = bit_cast<float>(a << 16) * bit_cast<float>(b << 16);
  const float high = bit_cast<float>(a & 0xffff0000) * bit_cast<float>(b & 0xffff0000);
  return bit_cast<uint32>(low) >> 16 | (bit_cast<uint32>(high) & 0xffff0000);
}

// ---- Conversions

WS_INLINE float widen(fp16 x) { return bit_cast<_Float16>(x); }

// For CDNA3, which has no instruction for it.
WS_INLINE bf16 round_to_bf16(float x) {
  const uint32 bits = bit_cast<uint32>(x);
  return {static_cast<uint16>(x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

// The conversion makes NaN of what is too large, and the median instruction a number of NaN.
WS_INLINE float saturate_for_fp8(float x) {
  constexpr float LIMIT = FP8_MAX<NativeFp8>;
  return x != x ? x : __builtin_amdgcn_fmed3f(x, -LIMIT, LIMIT);
}

template <class T>
WS_INLINE Vector<T, 2> narrow(float first, float second) {
  if constexpr (is_same<T, fp32>) {
    return {first, second};
  } else if constexpr (is_fp8<T>) {
    static_assert(is_same<T, NativeFp8>, "this target has the other FP8 format");
    const int bits = __builtin_amdgcn_cvt_pk_fp8_f32(saturate_for_fp8(first),
                                                     saturate_for_fp8(second), 0, false);
    return bit_cast<Vector<T, 2>>(static_cast<uint16>(bits));
  } else if constexpr (is_same<T, bf16>) {
#ifdef __gfx950__
    return {bit_cast<bf16>(static_cast<__bf16>(first)),
            bit_cast<bf16>(static_cast<__bf16>(second))};
#else
    return {round_to_bf16(first), round_to_bf16(second)};
#endif
  } else {
    return {bit_cast<fp16>(static_cast<_Float16>(first)),
            bit_cast<fp16>(static_cast<_Float16>(second))};
  }
}

#ifdef __gfx950__
// The two e2m1 codes in a byte of `word`, as bf16, times the power of two in the exponent of
// `scale`.
template <int BYTE>
WS_INLINE uint32 widen_e2m1(uint32 word, float scale) {
  return bit_cast<uint32>(__builtin_amdgcn_cvt_scalef32_pk_bf16_fp4(word, scale, BYTE));
}
#endif

template <class T>
WS_INLINE uint32 scale_sums_of_pairs(uint32 a, uint32 b, uint32 scale) {
  const auto of = [&](int half) {
    const auto wide = [&](uint32 word) { return widen(bit_cast<Vector<T, 2>>(word).at[half]); };
    return (wide(a) + wide(b)) * wide(scale);
  };
  return bit_cast<uint32>(narrow<T>(of(0), of(1)));
}
