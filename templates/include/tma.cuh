// Clusters, transaction barriers and tensor copies (TMA), from sm_90 on. One instruction to a
// wrapper.
#pragma once
#include "include/nvidia.cuh"

// Opaque; the host encodes it. Every map here has three dimensions, innermost first.
struct alignas(64) TensorMap {
  uint64 words[16];
};

// ---- Warp roles

constexpr int WARPGROUP_SIZE = 128;

// True in one lane of a converged warp. Unlike `lane == 0`, it tells the assembler that what
// follows runs once, which saves a loop around each tensor copy.
WS_INLINE bool elected() {
  int chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p; }"
               : "=r"(chosen));
  return chosen;
}

// A whole warpgroup calls these together.
template <int COUNT>
WS_INLINE void lower_registers_to() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
WS_INLINE void raise_registers_to() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// ---- Clusters. Their barrier counts only threads that have not exited.

// This does not publish the thread's writes: that would take a fence of the whole GPU.
WS_INLINE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }

WS_INLINE void cluster_wait() { asm volatile("barrier.cluster.wait.acquire;" ::: "memory"); }

// Where `shared` lies in the cluster's block `rank`.
WS_INLINE uint32 address_in_block(const void* shared, int rank) {
  uint32 address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address)
      : "r"(shared_address(shared)), "r"(rank));
  return address;
}

// ---- Barriers in shared memory. A phase ends when its arrivals and its expected bytes are in.

struct Barrier {
  uint64 state;

  WS_INLINE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals)
                 : "memory");
  }

  WS_INLINE void end() {
    asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  WS_INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  WS_INLINE void arrive_in_block(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in_block(this, rank))
                 : "memory");
  }

  // Adds bytes to those that the phase waits for. An arrival must follow.
  WS_INLINE void expect(int bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(bytes)
                 : "memory");
  }

  WS_INLINE void arrive_expecting(int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }

  // One of the counted arrivals, made when this thread's cp.async copies have landed.
  WS_INLINE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this))
                 : "memory");
  }

  // Never blocks.
  WS_INLINE bool has_passed(int phase) {
    int passed;
    asm volatile(
        "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;"
        " selp.b32 %0, 1, 0, p; }"
        : "=r"(passed)
        : "r"(shared_address(this)), "r"(phase)
        : "memory");
    return passed;
  }

  // Blocks for a while at most.
  WS_INLINE bool passes_soon(int phase) {
    int passed;
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
        " selp.b32 %0, 1, 0, p; }"
        : "=r"(passed)
        : "r"(shared_address(this)), "r"(phase)
        : "memory");
    return passed;
  }

  // A new barrier counts as having passed phase 1.
  WS_INLINE void wait(int phase) {
    while (!passes_soon(phase)) {
    }
  }
};

// Makes initialised barriers visible to the cluster, ahead of cluster_arrive.
WS_INLINE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// ---- Asynchronous copies

// Orders this thread's ordinary shared-memory accesses against those of the copy engine.
WS_INLINE void fence_copy_engine() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The same for global memory, with what this thread has acquired from others.
WS_INLINE void fence_global_copies() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

WS_INLINE void copy_word_async(void* shared, const void* global) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(shared)), "l"(global)
               : "memory");
}

// Stores 16 bytes in another block and counts them on a barrier of that block. Both addresses come
// from address_in_block.
WS_INLINE void send_to_block(uint32 address, const float* four, uint32 barrier) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(address),
      "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]), "r"(barrier)
      : "memory");
}

WS_INLINE void prefetch_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

struct Coordinates {
  int column, row, batch;
};

// Into the L2 cache.
WS_INLINE void prefetch_box(const TensorMap& map, Coordinates at) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::"l"(&map),
               "r"(at.column), "r"(at.row), "r"(at.batch)
               : "memory");
}

// Elements outside the tensor arrive as zeros, and count towards the barrier's bytes.
WS_INLINE void load_box(void* shared, const TensorMap& map, Coordinates at, Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared_address(shared)),
      "l"(&map), "r"(at.column), "r"(at.row), "r"(at.batch), "r"(shared_address(&done))
      : "memory");
}

// The same, into each block of the cluster whose bit is set, at the same offsets.
WS_INLINE void multicast_box(void* shared, const TensorMap& map, Coordinates at, Barrier& done,
                             uint16 blocks) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(shared)),
      "l"(&map), "r"(at.column), "r"(at.row), "r"(at.batch), "r"(shared_address(&done)), "h"(blocks)
      : "memory");
}

// Tells the L2 cache how to keep what a copy reads.
struct CachePolicy {
  uint64 bits;

  static WS_INLINE CachePolicy evict_first() {
    uint64 bits;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(bits));
    return {bits};
  }
};

WS_INLINE void load_box(void* shared, const TensorMap& map, Coordinates at, Barrier& done,
                        CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(shared)),
      "l"(&map), "r"(at.column), "r"(at.row), "r"(at.batch), "r"(shared_address(&done)),
      "l"(policy.bits)
      : "memory");
}

WS_INLINE void multicast_box(void* shared, const TensorMap& map, Coordinates at, Barrier& done,
                             uint16 blocks, CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster.L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6, %7;" ::"r"(
          shared_address(shared)),
      "l"(&map), "r"(at.column), "r"(at.row), "r"(at.batch), "r"(shared_address(&done)),
      "h"(blocks), "l"(policy.bits)
      : "memory");
}

// Elements outside the tensor are dropped.
WS_INLINE void store_box(const TensorMap& map, Coordinates at, const void* shared) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map),
      "r"(at.column), "r"(at.row), "r"(at.batch), "r"(shared_address(shared))
      : "memory");
}

WS_INLINE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Returns when this thread's committed stores no longer need their shared memory.
WS_INLINE void await_stores_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Returns when this thread can see what they wrote.
WS_INLINE void await_stores() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// Stores four 8x8 matrices of 16-bit elements. Lane l gives the address of row l % 8 of matrix
// l / 8, and holds columns 2 (l % 4) and the next of row l / 4 of each.
WS_INLINE void store_matrices(void* shared, const uint32 (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   shared_address(shared)),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}

// The same with each matrix transposed: a lane holds those two rows of column l / 4.
WS_INLINE void store_transposed_matrices(void* shared, const uint32 (&pairs)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   shared_address(shared)),
               "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
               : "memory");
}
