// A loop whose tiles are loaded to shared memory some steps ahead.
//
// On Hopper, when TMA brings every tile, the warps never meet: the last to finish with a buffer
// starts its next copy. Otherwise the block meets once a step. AMD holds one step in LDS and the
// next in registers.
#pragma once
#include "language/feed.cuh"

// The emulator supplies this, and stops a thread that enters a second pipeline.
#ifdef WS_EMULATED
extern "C" __device__ void ws_in_pipeline(int);
#else
WS_INLINE void ws_in_pipeline(int) {}
#endif

namespace language {

// What a block can have, less a little for reductions.
// clang-format off
constexpr int PIPELINE_BYTES = {{shared_limit}} - 2048;
// clang-format on

// All pipelines use the dynamic shared memory, as they do not nest. src/compiler/resources.rs
// learns its size from the names of these variables.
template <int BYTES>
__device__ __attribute__((used)) char ws_dynamic_shared = 0;

template <int BYTES>
WS_INLINE uint8* dynamic_shared() {
  extern __shared__ __align__(1024) uint8 stages[];
  static_cast<void>(&ws_dynamic_shared<BYTES>);
  return stages;
}

namespace types {

// A step's indices and its tiles, for a structured binding.
template <class... Parts>
struct Step;
// clang-format off
{{#each [2, 3, 4, 5, 6, 7]}}
template <{{#each (range this)}}{{#if this}}, {{/if}}class Part{{this}}{{/each}}>
struct Step<{{#each (range this)}}{{#if this}}, {{/if}}Part{{this}}{{/each}}> { {{#each (range this)}}Part{{this}} part{{this}}; {{/each}} };
{{/each}}
// clang-format on

// The feeds, each with the place of its buffers.
template <int STAGES, int OFFSET, class... Places>
struct Feeds {
  static constexpr int END = OFFSET;
  template <class F>
  WS_INLINE void for_each(uint8*, int, const F&) {}
  template <class... Parts>
  static WS_INLINE Step<Parts...> tiles(uint8*, int, bool*, const Parts&... parts) {
    return {parts...};
  }
};

template <int STAGES, int OFFSET, class P, class... Others>
struct Feeds<STAGES, OFFSET, P, Others...> {
  using Buffer = typename Feed<P>::Buffer;
  using Rest = Feeds<STAGES, OFFSET + (Feed<P>::ADVANCES ? STAGES : 1) * Buffer::BYTES, Others...>;
  static constexpr int END = Rest::END;
  Feed<P> feed;
  Rest rest;

  WS_INLINE explicit Feeds(const P& place, const Others&... others)
      : feed(place), rest{others...} {}

  static WS_INLINE Buffer buffer(uint8* memory, uint32 step) {
    return Buffer(memory + OFFSET + (Feed<P>::ADVANCES ? step % STAGES * Buffer::BYTES : 0));
  }

  template <class F>
  WS_INLINE void for_each(uint8* memory, int step, const F& f) {
    f(feed, buffer(memory, step));
    rest.for_each(memory, step, f);
  }

  template <class... Parts>
  static WS_INLINE auto tiles(uint8* memory, int step, bool* is_being_read, const Parts&... parts) {
    return Rest::tiles(memory, step, is_being_read, parts...,
                       Buffer(buffer(memory, step).bytes, is_being_read));
  }
};

template <int WANTED, int N, class... Places>
class Pipeline {
  static constexpr bool IS_ASYNC = MIN_STAGES > 1;
  static constexpr int ONCE = ((Feed<Places>::ADVANCES ? 0 : Feed<Places>::Buffer::BYTES) + ...);
  static constexpr int EACH = (Feed<Places>::Buffer::BYTES + ...) - ONCE;
  static constexpr int STAGES = IS_ASYNC ? ws::clamp((PIPELINE_BYTES - ONCE) / EACH, 1, WANTED) : 1;
  // With a stage to spare, a step's products run on into the next step.
  static constexpr int LAG = HAS_WARPGROUPS && STAGES > 2, AHEAD = STAGES - LAG;
  static constexpr bool MAY_MAP = (Feed<Places>::SUITS_TMA || ...);
  using All = Feeds<STAGES, 0, Places...>;

 public:
  WS_INLINE Pipeline(const Steps<N>& range, const Places&... places)
      : feeds(places...), first(range.start), steps((range.stop - range.start + N - 1) / N) {
    feeds.for_each(memory(), 0, [&](auto& feed, auto) { is_all_mapped &= feed.is_mapped(); });
    ws_in_pipeline(true);
    set_up_barriers();
#pragma unroll 1
    for (int ahead = 0; ahead < AHEAD; ++ahead) start<true>(ahead);
    if constexpr (!IS_ASYNC) land<true>(0);
    if (!is_all_mapped) await_copies<AHEAD - 1>();
    if constexpr (!IS_ASYNC) start<false>(1);
  }

  Pipeline(const Pipeline&) = delete;

  // After a `break`, copies are still on their way.
  WS_INLINE ~Pipeline() {
    retire_products<0>();
#pragma unroll 1
    for (int later = step + 1; later < step + AHEAD && later < steps; ++later) await_boxes(later);
    Transfer::await<0>();
    sync_block();
    end_barriers();
    ws_in_pipeline(false);
  }

  struct Iterator {
    Pipeline& own;
    WS_INLINE bool operator!=(int steps) const { return own.step < steps; }
    WS_INLINE void operator++() { own.advance(); }
    WS_INLINE auto operator*() const {
      own.await_boxes(own.step);
      own.has_product = false;
      return All::tiles(memory(), own.step, &own.has_product,
                        arange<N>(own.first + int64{own.step} * N));
    }
  };
  WS_INLINE Iterator begin() { return {*this}; }
  WS_INLINE int end() const { return steps; }

 private:
  static WS_INLINE uint8* memory() { return dynamic_shared<All::END>(); }

  WS_INLINE void advance() {
    if (has_product)
      retire_products<LAG>();
    else
      retire_products<0>();
    if constexpr (!IS_ASYNC) {
      sync_block();
      land<false>(step + 1);
      sync_block();
      start<false>(step + 2);
    } else if (__builtin_expect(is_all_mapped, (Feed<Places>::SUITS_TMA && ...))) {
      if (step + AHEAD < steps) hand_over(step + AHEAD);
    } else {
      // One barrier says that the next step is there, and that the oldest buffer is free.
      await_copies<ws::max(AHEAD - 2, 0)>();
      start<false>(step + AHEAD);
      if constexpr (AHEAD == 1) await_copies<0>();
    }
    ++step;
  }

  template <bool MAY_BE_FIRST>
  WS_INLINE void start(int next) {
    const bool is_first = MAY_BE_FIRST && next == 0;
    if (next < steps) {
      start_boxes_in_first_warp(next, is_first);
      feeds.for_each(memory(), next, [&](auto& feed, const auto& buffer) {
        if ((feed.ADVANCES || is_first) && !feed.is_mapped()) feed.start(next, buffer);
      });
    }
    Transfer::commit();
  }

  template <bool IS_FIRST>
  WS_INLINE void land(int next) {
    feeds.for_each(memory(), next, [&](auto& feed, const auto& buffer) {
      if ((feed.ADVANCES || IS_FIRST) && next < steps) feed.land(next, buffer);
    });
  }

  template <int LATER>
  static WS_INLINE void await_copies() {
    Transfer::await<LATER>();
    publish_to_tensor_cores();
    sync_block();
  }

#ifdef WS_HAS_WARPGROUPS
  struct Stage {
    Barrier filled;
    // Warps that have finished with it, over all its turns.
    uint32 finished;
  };

  static WS_INLINE Stage& stage_of(uint32 step) {
    __shared__ Stage barriers[STAGES];
    return barriers[step % STAGES];
  }

  static WS_INLINE void set_up_barriers() {
    if constexpr (MAY_MAP) {
      if (thread_index() < STAGES) {
        stage_of(thread_index()).filled.init(1);
        stage_of(thread_index()).finished = 0;
      }
      // The copy engine must also see what ordinary writes an earlier loop left in the buffers.
      fence_copy_engine();
      sync_block();
    }
  }

  static WS_INLINE void end_barriers() {
    if (MAY_MAP && thread_index() < STAGES) stage_of(thread_index()).filled.end();
  }

  // The last warp to finish with a buffer has it filled for the `next` step.
  WS_INLINE void hand_over(int next) {
    sync_warp();
    uint32* const finished = &stage_of(next).finished;
    const bool is_last =
        elected() && vendor::count_in_block(finished) % BLOCK_WARPS == BLOCK_WARPS - 1;
    if (ws::ballot(is_last) != 0 && elected()) start_boxes(next, false);
    sync_warp();
  }

  WS_INLINE void start_boxes_in_first_warp(int next, bool is_first) {
    if (MAY_MAP && ws::shuffle(thread_index(), 0) == 0 && elected()) start_boxes(next, is_first);
    sync_warp();
  }

  WS_INLINE void start_boxes(int next, bool is_first) {
    if constexpr (MAY_MAP) {
      Barrier& filled = stage_of(next).filled;
      const auto is_due = [&](auto& feed) {
        return (feed.ADVANCES || is_first) && feed.is_mapped();
      };
      int bytes = 0;
      feeds.for_each(memory(), next,
                     [&](auto& feed, auto to) { bytes += is_due(feed) * to.BYTES; });
      filled.arrive_expecting(bytes);
      feeds.for_each(memory(), next, [&](auto& feed, const auto& to) {
        if (is_due(feed)) feed.load_boxes(next, to, filled);
      });
    }
  }

  static WS_INLINE void await_boxes(uint32 step) {
    if constexpr (MAY_MAP) stage_of(step).filled.wait(step / STAGES % 2);
  }
#else
  static WS_INLINE void set_up_barriers() {}
  static WS_INLINE void end_barriers() {}
  static WS_INLINE void hand_over(int) {}
  static WS_INLINE void start_boxes_in_first_warp(int, bool) {}
  static WS_INLINE void await_boxes(int) {}
#endif

  All feeds;
  const int64 first;
  const int steps;
  int step = 0;
  bool is_all_mapped = true;
  // Whether the newest product that may be running is this step's.
  bool has_product = false;
};

}  // namespace types

// The steps that the first of these indices and places to have any goes through.
template <class First, class... Rest>
WS_INLINE auto steps_among(const First& first, const Rest&... rest) {
  if constexpr (STEP_OF<First> > 0) {
    return first;
  } else {
    static_assert(sizeof...(Rest) > 0, "a pipeline needs a place that is indexed by a range<N>");
    return steps_among(rest...);
  }
}

template <int STAGES, class... Places>
WS_INLINE auto pipeline(const Places&... places) {
  static_assert(STAGES >= 1 && STAGES <= 16, "a pipeline has from 1 to 16 stages");
  static_assert(sizeof...(Places) <= 6, "a pipeline has at most six places");
  const auto steps = steps_among(places.first.index..., places.last.index...);
  return Pipeline<STAGES, STEP_OF<Plain<decltype(steps)>>, Places...>(steps, places...);
}

}  // namespace language
