// Loads that check their bounds in hardware, and the waits that go with them (CDNA ISA, "Vector
// Memory Operations"). hipRTC 6 has no builtins for them, so they are LLVM's intrinsics by name.
#pragma once
#include "include/amd_matrix.cuh"

namespace buffer {

using Words = atom::Lanes<int, 4>;
using SharedBytes = __attribute__((address_space(3))) void*;

__device__ Words raw_load(Words resource, int offset, int scalar_offset,
                          int policy) __asm("llvm.amdgcn.raw.buffer.load.v4i32");
__device__ void raw_load_to_lds(Words resource, SharedBytes to, int bytes, int offset,
                                int scalar_offset, int fixed_offset,
                                int policy) __asm("llvm.amdgcn.raw.buffer.load.lds");

// No range is this long.
constexpr uint32 OUTSIDE = 1u << 31;
// What a wave loads with one instruction.
constexpr int CHUNK_BYTES = 16 * WARP_SIZE;

// Bytes of memory, which the whole wave must agree on. What lies past them loads as zeros.
//
// Loads have no scalar offset, as the ISA's editions differ on whether the check counts it.
class Range {
 public:
  // A stride of 0 makes offsets count bytes. The last word says that elements have 32 bits.
  WS_INLINE Range(const void* start, int bytes)
      : resource{static_cast<int>(reinterpret_cast<uint64>(start)),
                 static_cast<int>(reinterpret_cast<uint64>(start) >> 32), bytes, 4 << 15} {}

  WS_INLINE Words load(uint32 offset) const { return raw_load(resource, offset, 0, 0); }

  // Lane l's 16 bytes go to `chunk` + 16 l, past the registers. Only CDNA4 moves so many.
  WS_INLINE void load_to_lds(uint8* chunk, uint32 offset) const {
    raw_load_to_lds(resource, (SharedBytes)chunk, 16, offset, 0, 0, 0);
  }

 private:
  Words resource;
};

// Waits for this wave's loads, but for the newest LATER. The count's two high bits lie apart.
template <int LATER>
WS_INLINE void await_loads() {
  static_assert(LATER < 64, "the counter has six bits");
  __builtin_amdgcn_s_waitcnt(0x0f70 | LATER % 16 | LATER / 16 << 14);
}

// A barrier for LDS alone. The fences of sync_block would wait for the loads in flight.
WS_INLINE void sync_lds() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_s_waitcnt(0xc07f);
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

}  // namespace buffer

// Tells the compiler that all lanes have the same value, which can then lie in a scalar register.
WS_INLINE int uniform(int value) { return __builtin_amdgcn_readfirstlane(value); }

// The same value, which the compiler works out here, and no longer knows.
template <class T>
WS_INLINE T pinned(T value) {
  asm volatile("" : "+v"(value));
  return value;
}

// The compiler moves no instruction across this.
WS_INLINE void keep_order() { __builtin_amdgcn_sched_barrier(0); }
