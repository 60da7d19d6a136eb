// What one block of gemm.cu does: it gives each warp its role.
#pragma once
#include "gemm/hooks.cuh"
#include "gemm/problem.cuh"

// clang-format off
constexpr bool SWAPPED = {{SWAPPED}};
constexpr int ROW_STEPS = {{ROW_STEPS}};
constexpr bool GATHERED = {{GATHERED}};
constexpr Pair PAIR = Pair::{{PAIR}};
constexpr int SPLIT_K = {{SPLIT_K}};
constexpr int STORE_PASSES = {{STORE_PASSES}};
constexpr int BLOCKS_PER_SM = {{BLOCKS_PER_SM}};
constexpr bool USES_TMA = true;

{{#if (eq target "sm_90a")}}
#include "gemm/sm_90a/consumer.cuh"
{{else}}
#include "gemm/sm_100a/consumer.cuh"
{{/if}}
// clang-format on
#include "gemm/tma/dynamic_schedule.cuh"
#include "gemm/tma/gather.cuh"
#include "gemm/tma/producer.cuh"
#include "gemm/tma/scale_producer.cuh"

// The last warps of a block have no role in the GEMM.
constexpr int FIRST_SPARE_WARP = CONSUMER_WARPS + PRODUCER_WARPS + HAS_ISSUING_WARP;
[[maybe_unused]] constexpr int SPARE_WARPS = THREADS / WARP_SIZE - FIRST_SPARE_WARP;

// A producer warp: walks this block's tiles and feeds their stages to the consumer warps.
template <class Producer, class Hooks>
WS_INLINE void produce_tiles(Shared& shared, TileScheduler scheduler,
                             DynamicSchedule<Hooks> schedule, const Producer& producer,
                             Hooks& hooks, bool is_early) {
  PipelineState pipeline;
  for (Tile tile; scheduler.next(schedule, tile); is_early = false) {
    if (hooks.may_lack_rows(tile.group)) {
      producer.prefetch_weights(tile);
      hooks.await_rows(tile.group);
      fence_global_copies();
    }
    producer.load(shared, pipeline, tile, is_early);
    if constexpr (SPLIT_K > 1) stay_out_of_exchange();
  }
  producer.announce_end(shared, pipeline);
}

// Waits for the other roles. Only then may the producers ask for their registers, which the
// consumers might else never get.
WS_INLINE void sync_roles() {
  sync_warp();
  sync_threads<THREADS>(ROLES_ENDED);
}

// clang-format off
template <class Hooks>
WS_INLINE void run_gemm(uint8* memory, Hooks& hooks, {{references}}) {
  // clang-format on
  static_assert(!Hooks::IS_PART || (TRADES_REGISTERS && CLUSTER == 1),
                "a part of a kernel has two math warpgroups and no cluster");
  Shared& shared = *reinterpret_cast<Shared*>(memory);
  const int warp = ws::shuffle(thread_index() / WARP_SIZE, 0);
  const Sources row_sources{tokens, token_count, sources.data};
  const OperandProducer operands{a, b, up, streams_weights != 0, box_rows, row_sources};
  const ScaleProducer scales{a_scales_map, a_scales, b_scales, up_scales, a_scales_are_mapped != 0,
                             row_sources};

  if (warp == CONSUMER_WARPS) operands.prefetch_maps();
  if (warp == CONSUMER_WARPS + 1) scales.prefetch_maps();
  // A pair allocates its tensor memory together, so both blocks must have started.
  if constexpr (HAS_ISSUING_WARP && PAIR != Pair::none) {
    cluster_arrive();
    cluster_wait();
  }
  if (warp == 0) {
    shared.init_barriers();
    sync_warp();
    prepare_consumers(shared, Hooks::IS_LAST);
  }
  if constexpr (Hooks::IS_PART) fence_copy_engine();
  sync_after_setup();
  if constexpr (!Hooks::IS_PART && !GATHERED) ws::pdl_launch_dependents();

  // Blackwell's producers need more registers in any part or for block scales, and its consumers
  // can spare them.
  constexpr int EXTRA = !HAS_ISSUING_WARP           ? Hooks::SPARE_REGISTERS
                        : Hooks::IS_PART            ? 32
                        : LOADS_SCALES || IS_PACKED ? 16
                                                    : 0;
  if (warp >= CONSUMER_WARPS) {
    if constexpr (TRADES_REGISTERS) lower_registers_to<PRODUCER_REGISTERS + EXTRA>();
    if (HAS_ISSUING_WARP && warp == CONSUMER_WARPS + PRODUCER_WARPS) issue_mmas(shared);
    if (warp >= CONSUMER_WARPS + PRODUCER_WARPS) {
      if constexpr (!Hooks::IS_PART) return;
      if (warp >= FIRST_SPARE_WARP) hooks.use_spare_warp(warp - FIRST_SPARE_WARP);
    } else {
      // A layer's first GEMM admits the second only once the sort has ended. That one then finds
      // its first tile and loads the weights before it waits for the rows.
      constexpr bool MAY_BE_EARLY = GROUPING == Grouping::ends && !GATHERED && !Hooks::IS_PART;
      const bool is_early = MAY_BE_EARLY && groups_are_ready;
      if (is_early)
        ws::load_acquire_gpu(groups.data);
      else
        ws::pdl_wait();
      if constexpr (GATHERED) ws::pdl_launch_dependents();

      const int32* const ids = GROUPING == Grouping::ends ? group_ids.data : nullptr;
      const TileScheduler scheduler{
          {groups, ids ? listed_groups : group_count, ids, group_count}, m, tile_rows};
      const DynamicSchedule<Hooks> schedule{shared, tile_counter.data, hooks};
      const auto produce = [&](const auto& producer) {
        produce_tiles(shared, scheduler, schedule, producer, hooks, is_early);
      };
      if ((GATHERED || CODE_SCALE_WARPS > 0) && warp > CONSUMER_WARPS + LOADS_SCALES)
        // clang-format off
        produce({{#if (eq target "sm_90a")}}GatherProducer{row_sources} {{~else}}CodeScaleProducer{b_atoms, up_atoms, a_code_scales} {{~/if}});
      // clang-format on
      else if (LOADS_SCALES && warp > CONSUMER_WARPS)
        produce(scales);
      else
        produce(operands);
    }
    if constexpr (Hooks::IS_PART) {
      sync_roles();
      raise_registers_to<EVEN_REGISTERS>();
    }
  } else {
    if constexpr (TRADES_REGISTERS) raise_registers_to<CONSUMER_REGISTERS - EXTRA / 2>();
    ws::pdl_wait();
    consume_tiles(
        shared,
        Epilogue{a_scales, b_scales, up_scales, out_scales, b_bias, up_bias, bias_type, alpha,
                 limit, GATHERED && a_scales.stride[1] != 0 ? sources.data : nullptr, token_count},
        Store{out_map, out, out_is_aligned != 0}, hooks,
        GROUPING == Grouping::dense || tile_counter.data);
    if constexpr (Hooks::IS_PART) {
      Store::complete();
      sync_roles();
      hooks.end_tiles();
      lower_registers_to<EVEN_REGISTERS>();
    }
  }

  // Another block of the cluster may still be signalling this one's barriers.
  if constexpr (SIGNALS_CLUSTER) {
    cluster_arrive();
    cluster_wait();
  }
  // `warp` would hold one of the producers' few registers until here.
  if (Hooks::IS_PART && fresh(thread_index()) < WARP_SIZE) shared.end_barriers();
}
