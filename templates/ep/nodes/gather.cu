// clang-format off
/* warpsmith
format = 1
kernel = "ep_gather"
about = "sums by weight the rows that this node has for each token of the node buffers that this rank took in"

[parameters]
#include "ep/nodes/parameters.toml"

[arguments]
#include "include/signal_arguments.toml"
halves = "int32"
waited = "View<int64>"
agreed = "View<const int32>"
node = "int32"
#include "ep/rows_arguments.toml"
inbox = "View<uint8>"
node_capacity = "int32"
outbox = "View<uint8>"
*/
#include "ep/nodes/buffer.cuh"
#include "ep/rows.cuh"

extern "C" __global__ void __launch_bounds__(1024, 1) ep_gather({{arguments}}) {
  // clang-format on
  __shared__ Verdict verdict;
  __shared__ int counts[NODES];
  NodeCall call(scratch, status, rank, signature_with(signature, agreed), deadline_ms,
                flagged_words);
  uint32 absent = 0;
  if (!(halves & RECEIVE)) ws::pdl_launch_dependents();
  if (halves & SEND) {
    call.take_seat();
    // An origin rank's runs go to the peer that has its node buffer, by origin node and then by
    // owner.
#pragma unroll 1
    for (int i = block_index() * thread_count() + thread_index(); i < RANKS * LOCAL_EXPERTS;
         i += block_count() * thread_count()) {
      const int origin = i / LOCAL_EXPERTS, expert = i % LOCAL_EXPERTS, peer = origin % NODE_SIZE;
      runs_at(staged_runs, peer, origin - peer + rank)[expert] =
          runs(expert, origin) + run_of(expert * expert_pitch, 0);
    }
    if (rows.data) copy_to_area(rows, runs, expert_pitch, capacity, area, rank);
    call.arrive(absent);
  }
  if (!(halves & RECEIVE)) return;
  const auto buffer_from = [&](int origin) { return NodeBuffer{inbox.row(origin), node_capacity}; };
  for (int origin = thread_index(); origin < NODES; origin += thread_count())
    counts[origin] = ws::clamp(*buffer_from(origin).count(), 0, node_capacity);
  if (!call.await_arrivals(verdict, absent, {}, waited)) return;

  constexpr int CHUNKS = ceil_div(VECTORS, WARP_SIZE);
  const uint32 items = greatest_of<NODES>(counts) * NODES * CHUNKS;
#pragma unroll 1
  for (uint32 item = warp_number(call.blocks); item < items; item += warp_count(call.blocks)) {
    const int entry = item / CHUNKS / NODES, origin = item / CHUNKS % NODES, slot = lane_index();
    if (entry >= counts[origin]) continue;
    const int vector = item % CHUNKS * WARP_SIZE + lane_index();
    // Lanes past the row's end repeat its last vector, and store nothing.
    const int column = ws::min(vector, VECTORS - 1) * WIDTH;
    const int place = slot < TOP_K ? buffer_from(origin).places(entry)[slot] : -1;
    const float weight = slot < TOP_K ? buffer_from(origin).weights(entry)[slot] : 0.0f;
    float sums[WIDTH] = {};
#pragma unroll 1
    for (int shard = 0; shard < TP; ++shard) {
      const uint32 owner = first_owner_of(place) + shard - node * NODE_SIZE;
      const int64 run = owner < NODE_SIZE
                            ? runs_at(staged_runs, rank,
                                      origin * NODE_SIZE + owner)[expert_at(place) % LOCAL_EXPERTS]
                            : 0;
      add_runs<ws::min(TOP_K, 4)>(sums, area, area_rows, owner, run, place, weight, column);
    }
    Element* const row = reinterpret_cast<Element*>(outbox.row(origin)) + int64{entry} * HIDDEN;
    if (vector < VECTORS) store(row + column, narrow<Element>(sums));
  }

  // The caller may write the area again as soon as this kernel ends.
  call.finish_together(absent, {});
}
