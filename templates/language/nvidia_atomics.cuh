// Relaxed atomics of one GPU or of the whole system, and fences. amd_atomics.cuh has the same
// interface. Each gives the value before.
#pragma once
#include "include/nvidia.cuh"

namespace vendor {

#define WS_SCOPED(operation, ...)                                                     \
  if constexpr (IS_SYSTEM)                                                            \
    asm volatile("atom.relaxed.sys." operation " %0, [%1], " __VA_ARGS__ : "memory"); \
  else                                                                                \
    asm volatile("atom.relaxed.gpu." operation " %0, [%1], " __VA_ARGS__ : "memory")

#define WS_ATOMIC(name, T, operation, kind)                  \
  template <bool IS_SYSTEM>                                  \
  WS_INLINE T name(T* at, T value) {                         \
    WS_SCOPED(operation, "%0;" : "+" kind(value) : "l"(at)); \
    return value;                                            \
  }

// clang-format off
WS_ATOMIC(atomic_add, int32, "add.s32", "r")
WS_ATOMIC(atomic_add, uint32, "add.u32", "r")
WS_ATOMIC(atomic_add, int64, "add.u64", "l")
WS_ATOMIC(atomic_add, fp32, "add.f32", "f")
{{#each ["max", "min"]}}
WS_ATOMIC(atomic_{{this}}, int32, "{{this}}.s32", "r")
WS_ATOMIC(atomic_{{this}}, uint32, "{{this}}.u32", "r")
WS_ATOMIC(atomic_{{this}}, int64, "{{this}}.s64", "l")
{{/each}}
{{#each [["and", "and"], ["or", "or"], ["xor", "xor"], ["xchg", "exch"]]}}
WS_ATOMIC(atomic_{{this.[0]}}, uint32, "{{this.[1]}}.b32", "r")
WS_ATOMIC(atomic_{{this.[0]}}, uint64, "{{this.[1]}}.b64", "l")
{{/each}}

{{#each [["uint16", "b16", "h"], ["uint32", "b32", "r"], ["uint64", "b64", "l"]]}}
template <bool IS_SYSTEM>
WS_INLINE {{this.[0]}} atomic_cas({{this.[0]}}* at, {{this.[0]}} expected, {{this.[0]}} value) {
  WS_SCOPED("cas.{{this.[1]}}", "%0, %2;" : "+{{this.[2]}}"(expected) : "l"(at), "{{this.[2]}}"(value));
  return expected;
}
{{/each}}
// clang-format on
#undef WS_ATOMIC
#undef WS_SCOPED

template <bool IS_SYSTEM>
WS_INLINE void fence() {
  if constexpr (IS_SYSTEM)
    asm volatile("fence.acq_rel.sys;" ::: "memory");
  else
    asm volatile("fence.acq_rel.gpu;" ::: "memory");
}

}  // namespace vendor
