// clang-format off
/* warpsmith
format = 1
kernel = "ep_unpack"
about = "fetches the rows of this rank's experts from the node buffers that its node has taken in"

[parameters]
#include "ep/nodes/parameters.toml"

[arguments]
#include "include/signal_arguments.toml"
waited = "View<int64>"
agreed = "View<const int32>"
node = "int32"
max_tokens = "int32"
inbox = "Symmetric"
node_capacity = "int32"
vectors = "int32"
#include "ep/receive_arguments.toml"
*/
#include "ep/nodes/buffer.cuh"
#include "ep/receive.cuh"
// clang-format on

// The node buffers of all ranks, as a Fetcher reads them. It knows a token by its entry.
struct NodeBuffers {
  const Symmetric& inbox;
  const int capacity, max_tokens, message_bytes, own_rank;

  WS_INLINE NodeBuffer from(int sender) const {
    return {inbox.at[sender % NODE_SIZE] + sender / NODE_SIZE * inbox.pitch, capacity};
  }
  WS_INLINE int length(int sender, int expert) const {
    return ws::clamp(from(sender).lengths()[expert], 0, max_tokens);
  }

  WS_INLINE int rank() const { return own_rank; }
  WS_INLINE int slot_info(int sender, int entry, int slot) const {
    const int place = slot < TOP_K ? from(sender).places(entry)[slot] : -1;
    const bool is_repeat = first_slot_with(place) != slot;
    if (first_owner_of(place) != own_rank / TP * TP) return -1;
    return is_repeat ? repeat_of(expert_at(place)) : place;
  }
  WS_INLINE int index_of(int sender, int entry) const { return from(sender).tokens()[entry]; }
  WS_INLINE const uint8* message_at(int sender, int entry) const {
    return from(sender).message(entry, message_bytes);
  }
};

// There can be many senders, and their lengths are on other GPUs, so all are read at once.
WS_INLINE void lay_out(Layout& layout, const NodeBuffers& buffers, bool has_gaps) {
  const int first_expert = buffers.rank() / TP * LOCAL_EXPERTS;
#pragma unroll 1
  for (int i = thread_index(); i < RANKS * (LOCAL_EXPERTS + 1); i += thread_count()) {
    const int sender = i / (LOCAL_EXPERTS + 1), expert = i % (LOCAL_EXPERTS + 1);
    if (expert < LOCAL_EXPERTS)
      layout.starts[sender][expert] = buffers.length(sender, first_expert + expert);
    else
      layout.tokens[sender] = ws::clamp(*buffers.from(sender).count(), 0, buffers.capacity);
  }
  sync_block();
#pragma unroll 1
  for (int expert = thread_index() / WARP_SIZE; expert < LOCAL_EXPERTS;
       expert += thread_count() / WARP_SIZE) {
    int rows = 0;
#pragma unroll 1
    for (int sender = lane_index(); sender - lane_index() < RANKS; sender += WARP_SIZE) {
      const int length = sender < RANKS ? layout.starts[sender][expert] : 0;
      const int through = ws::inclusive_scan(length);
      if (sender < RANKS) layout.starts[sender][expert] = rows + through - length;
      rows += ws::shuffle(through, WARP_SIZE - 1);
    }
    if (lane_index() == 0) layout.experts[expert] = rows;
  }
  close_gaps(layout, has_gaps);
}

// clang-format off
extern "C" __global__ void __launch_bounds__(1024, 1) ep_unpack({{arguments}}) {
  // clang-format on
  __shared__ Layout layout;
  __shared__ Verdict verdict;
  NodeCall call(scratch, status, rank, signature_with(signature, agreed), deadline_ms,
                flagged_words);
  uint32 absent = 0;
  call.take_seat();
  call.arrive(absent);
  if (!call.await_arrivals(verdict, absent, {}, waited)) return;
  const int warp = warp_number(call.blocks), warps = warp_count(call.blocks);

  const NodeBuffers buffers = {inbox, node_capacity, max_tokens, message_bytes_of(vectors),
                               node * NODE_SIZE + rank};
  const Results results = {out,      out_scales,  packed_scales, sources,       counts,  runs,
                           received, slot_counts, origins,       has_gaps != 0, capacity};
  lay_out(layout, buffers, results.has_gaps);
  if (block_index() == call.blocks - 1) report_runs(layout, results);
  if (stamp.data && block_index() == 0 && thread_index() == 0) stamp(0) = call.epoch();

  // Every rank has all the lengths, and so finds a rank that lacks room, on whichever node.
  const auto length = [&](int sender, int expert) { return buffers.length(sender, expert); };
  const bool may_lack_room =
      !has_gaps && capacity < RANKS * max_tokens * ws::min(TOP_K, LOCAL_EXPERTS);
#pragma unroll 1
  for (int owner = warp * TP; may_lack_room && owner < RANKS; owner += warps * TP)
    if (rows_for(owner, length) > capacity && lane_index() == WARP_SIZE - 1)
      call.refuse(TOO_MANY_ROWS, owner, node * NODE_SIZE);

  // A warp that has several tokens takes each whole, to read its places only once.
  const FetcherOf<NodeBuffers> fetcher = {layout, buffers, results, vectors};
  fetcher.fetch_between(0, LOCAL_EXPERTS, warp, warps,
                        fetcher.is_little(call.blocks) ? fetcher.chunks() : 1);

  // NCCL may write the inbox again as soon as this kernel ends.
  call.finish_together(absent, {});
}
