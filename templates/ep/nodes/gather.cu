// clang-format off
/* warpsmith
format = 1
kernel = "ep_gather"
about = "sums by weight the rows that this node has for each token of the parcels that this rank took in"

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
parcel_capacity = "int32"
outbox = "View<uint8>"
*/
#include "ep/nodes/parcel.cuh"
#include "ep/rows.cuh"

extern "C" __global__ void __launch_bounds__(1024, 1) ep_gather({{arguments}}) {
  // clang-format on
  __shared__ NodeCall::Roll roll;
  __shared__ int counts[NODES];
  NodeCall call(scratch, status, rank, signature_with(signature, agreed), deadline_ms, shares_gpu,
                flagged_words);
  uint32 absent = 0;
  if (halves & SEND) {
    // A home rank's runs go to the mate that has its parcel, by home node and then by holder.
#pragma unroll 1
    for (int i = block_index() * thread_count() + thread_index(); i < RANKS * LOCAL_EXPERTS;
         i += block_count() * thread_count()) {
      const int home = i / LOCAL_EXPERTS, expert = i % LOCAL_EXPERTS, mate = home % NODE_SIZE;
      runs_at(mail_runs, mate, home - mate + rank)[expert] =
          runs(expert, home) + run_of(expert * expert_pitch, 0);
    }
    if (rows.data) copy_to_area(rows, runs, expert_pitch, capacity, area, rank);
    call.arrive(absent);
  }
  if (!(halves & RECEIVE)) return;
  const auto parcel_from = [&](int home) { return Parcel{inbox.row(home), parcel_capacity}; };
  for (int home = thread_index(); home < NODES; home += thread_count())
    counts[home] = clamp(*parcel_from(home).count(), 0, parcel_capacity);
  if (!call.await_arrivals(roll, absent, {}, waited)) return;

  constexpr int CHUNKS = ceil_div(PIECES, WARP_SIZE);
  const uint32 items = greatest_of<NODES>(counts) * NODES * CHUNKS;
#pragma unroll 1
  for (uint32 item = warp_number(); item < items; item += warp_count()) {
    const int seat = item / CHUNKS / NODES, home = item / CHUNKS % NODES, slot = lane_index();
    if (seat >= counts[home]) continue;
    const int piece = item % CHUNKS * WARP_SIZE + lane_index();
    // Lanes past the row's end repeat its last piece, and store nothing.
    const int column = lesser(piece, PIECES - 1) * WIDTH;
    const int place = slot < TOP_K ? parcel_from(home).places(seat)[slot] : -1;
    const float weight = slot < TOP_K ? parcel_from(home).weights(seat)[slot] : 0.0f;
    float sums[WIDTH] = {};
#pragma unroll 1
    for (int shard = 0; shard < TP; ++shard) {
      const uint32 holder = first_holder_of(place) + shard - node * NODE_SIZE;
      const int64 run = holder < NODE_SIZE
                            ? runs_at(mail_runs, rank,
                                      home * NODE_SIZE + holder)[expert_at(place) % LOCAL_EXPERTS]
                            : 0;
      add_runs<lesser(TOP_K, 4)>(sums, area, area_rows, holder, run, place, weight, column);
    }
    Element* const row = reinterpret_cast<Element*>(outbox.row(home)) + int64{seat} * HIDDEN;
    if (piece < PIECES) store(row + column, narrow<Element>(sums));
  }

  // The caller may write the area again as soon as this kernel ends.
  call.arrive(absent);
  if (call.await_arrivals(roll, absent, {}, {})) call.finish_as_grid();
}
