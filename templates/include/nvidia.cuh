// What every NVIDIA kernel needs: indices, warp exchanges, arithmetic and conversions.
// One PTX instruction to a wrapper.
#pragma once
#include "include/types.cuh"

constexpr int WARP_SIZE = 32;
using LaneMask = uint32;
// All SMs share one L2 cache.
constexpr int CHIPLETS = 1;
using NativeFp8 = e4m3fn;

// ---- Indices

WS_INLINE int thread_index() {
  uint32 index;
  asm("mov.u32 %0, %%tid.x;" : "=r"(index));
  __builtin_assume(index < 1024);
  return index;
}

WS_INLINE int block_index() {
  uint32 index;
  asm("mov.u32 %0, %%ctaid.x;" : "=r"(index));
  __builtin_assume(index < 1u << 31);
  return index;
}

WS_INLINE int block_count() {
  uint32 count;
  asm("mov.u32 %0, %%nctaid.x;" : "=r"(count));
  __builtin_assume(count < 1u << 31);
  return count;
}

// Along any of the grid's three axes.
WS_INLINE int block_index(int axis) {
  int y, z;
  asm("mov.u32 %0, %%ctaid.y;" : "=r"(y));
  asm("mov.u32 %0, %%ctaid.z;" : "=r"(z));
  return axis == 0 ? block_index() : axis == 1 ? y : z;
}

WS_INLINE int block_count(int axis) {
  int y, z;
  asm("mov.u32 %0, %%nctaid.y;" : "=r"(y));
  asm("mov.u32 %0, %%nctaid.z;" : "=r"(z));
  return axis == 0 ? block_count() : axis == 1 ? y : z;
}

WS_INLINE int lane_index() { return thread_index() % WARP_SIZE; }

// ---- Ordering

WS_INLINE void sync_warp() { asm volatile("bar.warp.sync 0xffffffff;" ::: "memory"); }
WS_INLINE void sync_block() { asm volatile("bar.sync 0;" ::: "memory"); }

// A barrier of THREADS threads. Id 0 belongs to sync_block.
template <int THREADS>
WS_INLINE void sync_threads(int id) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(THREADS) : "memory");
}

// Counts towards such a barrier without waiting at it.
template <int THREADS>
WS_INLINE void arrive_at(int id) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(THREADS) : "memory");
}

namespace ws {

// From sm_90 on, a kernel may start before the previous one in the stream has ended.
// Every thread of a built-in kernel calls this before it touches global memory.
WS_INLINE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel run up to its own pdl_wait.
WS_INLINE void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace ws

WS_INLINE void prefetch(const void* global) { asm volatile("prefetch.L1 [%0];" ::"l"(global)); }

// The same into the L2 cache.
WS_INLINE void prefetch_far(const void* global) { asm volatile("prefetch.L2 [%0];" ::"l"(global)); }

// For data that is touched once. The caches drop it first, and so keep what will be read again.
WS_INLINE Vector<uint32, 4> load_streaming(const Vector<uint32, 4>* global) {
  Vector<uint32, 4> words;
  asm volatile("ld.global.cs.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.at[0]), "=r"(words.at[1]), "=r"(words.at[2]), "=r"(words.at[3])
               : "l"(global));
  return words;
}

// Says that 128 aligned bytes are dead, so that the L2 cache need not write them back. Until they
// are written again they hold anything.
WS_INLINE void discard_line(const void* global) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(global) : "memory");
}

namespace ws {

// Only for counting: the order of additions cannot change an integer sum.
WS_INLINE void atomic_increment(int* counter) {
  asm volatile("red.relaxed.gpu.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

// Gives the count before.
WS_INLINE int atomic_fetch_increment(int* counter) {
  int number;
  asm volatile("atom.relaxed.gpu.add.s32 %0, [%1], 1;" : "=r"(number) : "l"(counter) : "memory");
  return number;
}

// Blocks of one GPU tell each other of their writes through a counter.
WS_INLINE void atomic_increment_release(int* counter) {
  asm volatile("red.release.gpu.add.s32 [%0], 1;" ::"l"(counter) : "memory");
}

WS_INLINE int load_acquire_gpu(const int* counter) {
  int count;
  asm volatile("ld.acquire.gpu.s32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
  return count;
}

// Once the last poll has been acquired, the thread sees the writes that it has counted.
WS_INLINE int poll_counter(const int* counter) { return load_acquire_gpu(counter); }
WS_INLINE void acquire_polled() {}

}  // namespace ws

// A release after a barrier covers the whole block's writes here.
WS_INLINE void await_own_writes() {}

WS_INLINE uint32 shared_address(const void* shared) {
  return static_cast<uint32>(__cvta_generic_to_shared(shared));
}

// Starts a copy of 16 bytes to a shared_address. It reads `bytes`, which is 0, 8 or 16, and fills
// the rest with zeros.
WS_INLINE void copy_vector_async(uint32 shared, const void* global, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(shared), "l"(global),
               "r"(bytes)
               : "memory");
}

// Hides how a value was made. The compiler then keeps it in a register, and constants that are
// added to it become the offsets of instructions.
WS_INLINE uint32 opaque(uint32 value) {
  uint32 same;
  asm("mov.b32 %0, %1;" : "=r"(same) : "r"(value));
  return same;
}

WS_INLINE int64 opaque_wide(int64 value) {
  int64 same;
  asm("mov.b64 %0, %1;" : "=l"(same) : "l"(value));
  return same;
}

template <class T>
WS_INLINE T* opaque(T* pointer) {
  T* same;
  asm("mov.b64 %0, %1;" : "=l"(same) : "l"(pointer));
  return same;
}

// The same value, but what follows from it is worked out here, and not kept from earlier.
WS_INLINE int fresh(int value) {
  int same;
  asm volatile("mov.b32 %0, %1;" : "=r"(same) : "r"(value));
  return same;
}

namespace ws {

WS_INLINE void atomic_increment_shared(int* counter) {
  asm volatile("red.relaxed.cta.shared.add.s32 [%0], 1;" ::"r"(shared_address(counter)) : "memory");
}

}  // namespace ws

// ---- Exchanges within a warp. All its lanes take part.

namespace ws {

template <class T>
WS_INLINE T shuffle(T value, int lane) {
  uint32 bits;
  asm volatile("shfl.sync.idx.b32 %0, %1, %2, 31, 0xffffffff;"
               : "=r"(bits)
               : "r"(bit_cast<uint32>(value)), "r"(lane));
  return bit_cast<T>(bits);
}

template <class T>
WS_INLINE T shuffle_xor(T value, int mask) {
  uint32 bits;
  asm volatile("shfl.sync.bfly.b32 %0, %1, %2, 31, 0xffffffff;"
               : "=r"(bits)
               : "r"(bit_cast<uint32>(value)), "r"(mask));
  return bit_cast<T>(bits);
}

}  // namespace ws

// The same value, but kept in a register: the assembler cannot see how to work it out again, which
// it would otherwise do inside a loop.
template <class T>
WS_INLINE T held(T value) {
  return ws::shuffle_xor(value, 0);
}

namespace ws {

WS_INLINE LaneMask ballot(bool condition) {
  LaneMask lanes;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; vote.sync.ballot.b32 %0, p, 0xffffffff; }"
               : "=r"(lanes)
               : "r"(static_cast<int>(condition)));
  return lanes;
}

WS_INLINE int popcount(LaneMask lanes) {
  int count;
  asm("popc.b32 %0, %1;" : "=r"(count) : "r"(lanes));
  return count;
}

}  // namespace ws

WS_INLINE uint32 warp_max(uint32 value) {
  asm volatile("redux.sync.max.u32 %0, %0, 0xffffffff;" : "+r"(value));
  return value;
}

// ---- Arithmetic

// The other value, if one is NaN.
WS_INLINE float max_of(float a, float b) {
  float larger;
  asm("max.f32 %0, %1, %2;" : "=f"(larger) : "f"(a), "f"(b));
  return larger;
}

WS_INLINE float magnitude(float x) {
  asm("abs.f32 %0, %0;" : "+f"(x));
  return x;
}

namespace ws {

// a b + c, rounded once. Spelt out, it cannot be fused in one variant and not in another.
WS_INLINE float fma(float a, float b, float c) {
  asm("fma.rn.f32 %0, %1, %2, %0;" : "+f"(c) : "f"(a), "f"(b));
  return c;
}

}  // namespace ws

// Of two bf16 in each word. Subnormal numbers are kept.
WS_INLINE uint32 multiply_pairs(uint32 a, uint32 b) {
  constexpr uint32 MINUS_ZEROS = 0x80008000;
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(MINUS_ZEROS));
  return a;
}

// (a + b) scale, of two 16-bit floats in each word. The sums must be exact.
template <class T>
WS_INLINE uint32 scale_sums_of_pairs(uint32 a, uint32 b, uint32 scale) {
  if constexpr (is_same<T, bf16>) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(0x3f803f80), "r"(b));
    return multiply_pairs(a, scale);
  } else {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(0x3c003c00), "r"(b));
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(scale), "r"(0x80008000));
    return a;
  }
}

// Each of the low four nibbles of `choice` picks one of the eight bytes, and is under 8.
WS_INLINE uint32 pick_bytes(uint32 low, uint32 high, uint32 choice) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(choice));
  return low;
}

WS_INLINE uint32 byte_of(uint32 word, int index) {
  asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(0x4440 + index));
  return word;
}

// (a & b) | c. With two constants the compiler would make two instructions of it.
WS_INLINE uint32 and_or(uint32 a, uint32 b, uint32 c) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// One half of a word, in both halves. In this form it is free as the operand of a pair's
// arithmetic.
WS_INLINE uint32 half_twice(uint32 word, int index) {
  const uint16 half = bit_cast<Vector<uint16, 2>>(word).at[index];
  asm("mov.b32 %0, {%1, %1};" : "=r"(word) : "h"(half));
  return word;
}

// Within 2 ulp of 2^(x log2 e); results under 2^-126 become zero.
WS_INLINE float exponential(float x) {
  x *= 1.4426950408889634f;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Within 1 ulp; results under 2^-126 become zero.
WS_INLINE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

WS_INLINE float square_root(float x) {
  asm("sqrt.rn.f32 %0, %0;" : "+f"(x));
  return x;
}

// The natural one. Near 1 it is within 2^-21, which is many ulp.
WS_INLINE float logarithm(float x) {
  asm("lg2.approx.f32 %0, %0;" : "+f"(x));
  return x * 0.6931471805599453f;
}

// ---- Conversions. Narrowing rounds to nearest even; FP8 saturates at 448 and keeps NaN.

WS_INLINE float widen(fp16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

template <class T>
WS_INLINE Vector<T, 2> narrow(float first, float second) {
  if constexpr (is_same<T, fp32>) {
    return {first, second};
  } else if constexpr (is_fp8<T>) {
    static_assert(is_same<T, NativeFp8>, "this target has the other FP8 format");
    uint16 bits;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(bits) : "f"(first), "f"(second));
    return bit_cast<Vector<T, 2>>(bits);
  } else {
    uint32 bits;
    if constexpr (is_same<T, bf16>)
      asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(first), "f"(second));
    else
      asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(bits) : "f"(first), "f"(second));
    return bit_cast<Vector<T, 2>>(bits);
  }
}
