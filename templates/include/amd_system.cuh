// What CDNA kernels need to talk to other GPUs. The names and their meanings are those of
// nvidia_system.cuh, but there is no multicast.
#pragma once
#include "include/amd.cuh"

constexpr int MAX_POLLED = 8, VECTORS_IN_FLIGHT = 8;

WS_INLINE int thread_count() { return __builtin_amdgcn_workgroup_size_x(); }

// The counter runs at 100 MHz, whatever the core's clock.
WS_INLINE uint64 nanoseconds() { return 10 * __builtin_amdgcn_s_memrealtime(); }

WS_INLINE uint64 load_relaxed(const uint64* word) {
  return __hip_atomic_load(word, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}

WS_INLINE uint64 load_acquire(const uint64* word) {
  return __hip_atomic_load(word, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_SYSTEM);
}

WS_INLINE void store_relaxed(uint64* word, uint64 value) {
  __hip_atomic_store(word, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}

// The fence only starts the cache's write-back, and the compilers of ROCm 6 and 7 may not wait for
// it.
WS_INLINE void store_release(uint64* word, uint64 value) {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "");
  await_own_writes();
  store_relaxed(word, value);
}

WS_INLINE uint64 fetch_add(uint64* word, uint64 value) {
  return __hip_atomic_fetch_add(word, value, __ATOMIC_RELAXED, __HIP_MEMORY_SCOPE_SYSTEM);
}

// A write-back reaches only its own die's cache, so each block makes one for the whole system.
WS_INLINE void release_to_blocks() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "");
  await_own_writes();
}

WS_INLINE void fence_ranks() {
  __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "");
  await_own_writes();
}

WS_INLINE Vector<uint64, 2> load_relaxed(const Vector<uint64, 2>* pair) {
  return {load_relaxed(&pair->at[0]), load_relaxed(&pair->at[1])};
}

WS_INLINE void store_relaxed(Vector<uint64, 2>* pair, const Vector<uint64, 2>& words) {
  store_relaxed(&pair->at[0], words.at[0]);
  store_relaxed(&pair->at[1], words.at[1]);
}

WS_INLINE void replace_if_equal(uint64* word, uint64 expected, uint64 value) {
  __hip_atomic_compare_exchange_strong(word, &expected, value, __ATOMIC_RELAXED, __ATOMIC_RELAXED,
                                       __HIP_MEMORY_SCOPE_SYSTEM);
}
