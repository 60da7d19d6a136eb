// Relaxed atomics and fences. nvidia_atomics.cuh has the same interface, and describes it.
#pragma once
#include "include/amd.cuh"

namespace vendor {

template <bool IS_SYSTEM>
constexpr int SCOPE = IS_SYSTEM ? __HIP_MEMORY_SCOPE_SYSTEM : __HIP_MEMORY_SCOPE_AGENT;

// clang-format off
{{#each [["add", "fetch_add"], ["max", "fetch_max"], ["min", "fetch_min"], ["and", "fetch_and"],
         ["or", "fetch_or"], ["xor", "fetch_xor"], ["xchg", "exchange"]]}}
template <bool IS_SYSTEM, class T>
WS_INLINE T atomic_{{this.[0]}}(T* at, T value) {
  return __hip_atomic_{{this.[1]}}(at, value, __ATOMIC_RELAXED, SCOPE<IS_SYSTEM>);
}
{{/each}}
// clang-format on

template <bool IS_SYSTEM, class T>
WS_INLINE T atomic_cas(T* at, T expected, T value) {
  __hip_atomic_compare_exchange_strong(at, &expected, value, __ATOMIC_RELAXED, __ATOMIC_RELAXED,
                                       SCOPE<IS_SYSTEM>);
  return expected;
}

// The fence only starts the cache's write-back, and the compilers of ROCm 6 and 7 may not wait for
// it.
template <bool IS_SYSTEM>
WS_INLINE void fence() {
  if constexpr (IS_SYSTEM)
    __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "");
  else
    __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "agent");
  await_own_writes();
}

}  // namespace vendor
