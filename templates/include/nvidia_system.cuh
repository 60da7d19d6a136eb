// What NVIDIA kernels need to talk to other GPUs.
// One PTX instruction to a wrapper.
#pragma once
#include "include/types.cuh"

// Pairs of words that one of 1024 threads has the registers to poll at once.
#if __CUDA_ARCH__ < 1200
constexpr int MAX_POLLED = 8;
#else
constexpr int MAX_POLLED = 4;
#endif

// The same for vectors that it loads to add them up.
constexpr int VECTORS_IN_FLIGHT = __CUDA_ARCH__ < 1000 ? 8 : 4;

WS_INLINE int thread_count() {
  uint32 count;
  asm("mov.u32 %0, %%ntid.x;" : "=r"(count));
  __builtin_assume(count <= 1024);
  return count;
}

WS_INLINE uint64 nanoseconds() {
  uint64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// ---- Words that another GPU reads or writes meanwhile

WS_INLINE uint64 load_relaxed(const uint64* word) {
  uint64 value;
  asm volatile("ld.relaxed.sys.global.b64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

WS_INLINE uint64 load_acquire(const uint64* word) {
  uint64 value;
  asm volatile("ld.acquire.sys.global.b64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
  return value;
}

WS_INLINE void store_relaxed(uint64* word, uint64 value) {
  asm volatile("st.relaxed.sys.global.b64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

WS_INLINE void store_release(uint64* word, uint64 value) {
  asm volatile("st.release.sys.global.b64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

// The blocks of one GPU count themselves in a word, each after `release_to_blocks`. The last then
// calls `fence_ranks`, and its next stores release what all have written.
WS_INLINE uint64 fetch_add(uint64* word, uint64 value) {
  asm volatile("atom.relaxed.gpu.add.u64 %0, [%1], %0;" : "+l"(value) : "l"(word) : "memory");
  return value;
}
WS_INLINE void release_to_blocks() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }
WS_INLINE void fence_ranks() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

// Each word of a pair moves whole, but the two may not move together.
WS_INLINE Vector<uint64, 2> load_relaxed(const Vector<uint64, 2>* pair) {
  Vector<uint64, 2> words;
  asm volatile("ld.relaxed.sys.global.v2.b64 {%0, %1}, [%2];"
               : "=l"(words.at[0]), "=l"(words.at[1])
               : "l"(pair)
               : "memory");
  return words;
}

WS_INLINE void store_relaxed(Vector<uint64, 2>* pair, const Vector<uint64, 2>& words) {
  asm volatile("st.relaxed.sys.global.v2.b64 [%0], {%1, %2};" ::"l"(pair), "l"(words.at[0]),
               "l"(words.at[1])
               : "memory");
}

WS_INLINE void replace_if_equal(uint64* word, uint64 expected, uint64 value) {
  asm volatile("atom.relaxed.sys.global.cas.b64 %0, [%1], %0, %2;"
               : "+l"(expected)
               : "l"(word), "l"(value)
               : "memory");
}

// ---- Multicast addresses, from sm_90 on. The switch reaches every rank's copy.

// Stands between accesses to one place through its multicast address and through its own.
WS_INLINE void fence_aliases() { asm volatile("fence.proxy.alias;" ::: "memory"); }

WS_INLINE void store_everywhere(uint64* word, uint64 value) {
  asm volatile("multimem.st.relaxed.sys.global.b64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

// Only the floating-point form takes a vector. It moves the bits unchanged.
WS_INLINE void store_everywhere(Vector<uint32, 4>* vector, const Vector<uint32, 4>& words) {
  asm volatile("multimem.st.relaxed.sys.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(vector),
               "r"(words.at[0]), "r"(words.at[1]), "r"(words.at[2]), "r"(words.at[3])
               : "memory");
}

// The sum of all copies, in an order that the switch chooses. 16-bit floats are added in fp32.
template <class T>
WS_INLINE Vector<uint32, 4> load_sum(const Vector<uint32, 4>* vector) {
  Vector<uint32, 4> sum;
#define WS_LOAD_SUM(type)                                                                  \
  asm volatile("multimem.ld_reduce.relaxed.sys.global.add" type " {%0, %1, %2, %3}, [%4];" \
               : "=r"(sum.at[0]), "=r"(sum.at[1]), "=r"(sum.at[2]), "=r"(sum.at[3])        \
               : "l"(vector)                                                               \
               : "memory")
  if constexpr (is_same<T, fp16>) {
    WS_LOAD_SUM(".acc::f32.v4.f16x2");
  } else if constexpr (is_same<T, bf16>) {
    WS_LOAD_SUM(".acc::f32.v4.bf16x2");
  } else if constexpr (is_same<T, fp32>) {
    WS_LOAD_SUM(".v4.f32");
  } else {
    static_assert(is_same<T, int32>, "the switch cannot add this type");
#pragma unroll
    for (int i = 0; i < 4; ++i)
      asm volatile("multimem.ld_reduce.relaxed.sys.global.add.u32 %0, [%1];"
                   : "=r"(sum.at[i])
                   : "l"(&vector->at[i])
                   : "memory");
  }
#undef WS_LOAD_SUM
  return sum;
}
