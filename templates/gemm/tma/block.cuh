// What one block of gemm.cu does: it gives each warp its role.
#pragma once
#include "gemm/link.cuh"
#include "gemm/problem.cuh"

// clang-format off
constexpr bool SWAPPED = {{SWAPPED}};
constexpr Pair PAIR = Pair::{{PAIR}};
constexpr int SPLIT_K = {{SPLIT_K}};
constexpr int STORE_PASSES = {{STORE_PASSES}};

#include "gemm/{{target}}/math.cuh"
// clang-format on
#include "gemm/tma/loader.cuh"
#include "gemm/tma/turns.cuh"

// The last warps of a block have no role in the product.
constexpr int FIRST_SPARE_WARP = MATH_WARPS + LOADER_WARPS + HAS_ISSUING_WARP;
[[maybe_unused]] constexpr int SPARE_WARPS = THREADS / WARP_SIZE - FIRST_SPARE_WARP;

// A loader warp: walks this block's tiles and feeds their stages to the math warps.
template <class Loader, class Link>
WS_INLINE void load_tiles(Shared& shared, Scheduler scheduler, Turns<Link> turns,
                          const Loader& loader, Link& link) {
  Ring ring;
  for (Tile tile; scheduler.next(turns, tile);) {
    if (link.may_lack_rows(tile.group)) {
      loader.prefetch_weights(tile);
      link.await_rows(tile.group);
      fence_global_copies();
    }
    loader.load(shared, ring, tile);
    if constexpr (SPLIT_K > 1) stay_out_of_exchange();
  }
  loader.announce_end(shared, ring);
}

// Waits for the other roles. Only then may the loaders ask for their registers, which the math
// warps might else never get.
WS_INLINE void meet_after_product() {
  sync_warp();
  sync_threads<THREADS>(ROLES_ENDED);
}

// clang-format off
template <class Link>
WS_INLINE void run_product(uint8* memory, Link& link, {{references}}) {
  // clang-format on
  static_assert(!Link::IS_PART || (TRADES_REGISTERS && CLUSTER == 1),
                "a part of a kernel has two math warpgroups and no cluster");
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = from_lane(thread_index() / WARP_SIZE, 0);
  const OperandLoader operands{a, b, up, streams_weights != 0};
  const ScaleLoader scales{a_scales_map, a_scales, b_scales, up_scales, a_scales_are_mapped != 0};

  if (warp == MATH_WARPS) operands.prefetch_maps();
  if (warp == MATH_WARPS + 1) scales.prefetch_maps();
  if (warp == 0) {
    shared.init_barriers();
    sync_warp();
    prepare_math(shared, Link::IS_LAST);
  }
  if constexpr (Link::IS_PART) fence_copy_engine();
  sync_after_setup();
  if constexpr (!Link::IS_PART) admit_next_kernel();

  if (warp >= MATH_WARPS) {
    if constexpr (TRADES_REGISTERS) lower_registers_to<LOADER_REGISTERS + Link::SPARE_REGISTERS>();
    if (HAS_ISSUING_WARP && warp == MATH_WARPS + LOADER_WARPS) issue_products(shared);
    if (warp >= MATH_WARPS + LOADER_WARPS) {
      if constexpr (!Link::IS_PART) return;
      if (warp >= FIRST_SPARE_WARP) link.use_spare_warp(warp - FIRST_SPARE_WARP);
    } else {
      await_previous_kernel();
      const Scheduler scheduler{groups, group_count, m};
      const Turns<Link> turns{shared, drawn.data};
      if (LOADS_SCALES && warp > MATH_WARPS)
        load_tiles(shared, scheduler, turns, scales, link);
      else
        load_tiles(shared, scheduler, turns, operands, link);
    }
    if constexpr (Link::IS_PART) {
      meet_after_product();
      raise_registers_to<EVEN_REGISTERS>();
    }
  } else {
    if constexpr (TRADES_REGISTERS)
      raise_registers_to<MATH_REGISTERS - Link::SPARE_REGISTERS / 2>();
    await_previous_kernel();
    compute_tiles(shared,
                  Epilogue{a_scales, b_scales, up_scales, out_scales, b_bias, up_bias, bias_type,
                           alpha, limit},
                  Store{out_map, out, out_is_aligned != 0}, link);
    if constexpr (Link::IS_PART) {
      Store::complete();
      meet_after_product();
      link.end_tiles();
      lower_registers_to<EVEN_REGISTERS>();
    }
  }

  // The other block of a pair may still be signalling this one's barriers.
  if constexpr (PAIR != Pair::none) {
    cluster_arrive();
    cluster_wait();
  }
  if (Link::IS_PART && warp == 0) shared.end_barriers();
}
