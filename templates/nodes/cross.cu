// clang-format off
/* warpsmith
format = 1
kernel = "nodes_cross"
about = "one warp before NCCL's transfer and one after: they mark the wait for the watchdog, and carry failures between nodes"

[arguments]
scratch = "Symmetric"
status = "View<int64>"
rank = "int32"
signature = "int32"
agreed = "View<const int32>"
node_size = "int32"
node = "int32"
nodes = "int32"
mark = "View<int64>"
refusal = "int32"
is_after = "int32"
boxes = "View<uint8>"
*/
// clang-format on
#include "include/signal.cuh"

// Starts each message. Its receiver clears it.
struct alignas(16) Header {
  uint32 is_there, signature, failure;
};

// What best explains a failure comes last. It is kept above the failure's bits.
enum Evidence : uint32 { ABORTED = 1, PEER_SILENT, ALL_SILENT, OUT_OF_STEP, REPORTED };
constexpr int EVIDENCE_SHIFT = 28;

// clang-format off
extern "C" __global__ void __launch_bounds__(64) nodes_cross({{arguments}}) {
  // clang-format on
  if (is_after) ws::pdl_launch_dependents();
  ws::pdl_wait();
  const uint32 own_signature = signature_with(signature, agreed);
  const int first = node * node_size, lane = lane_index();
  const auto blame = [&](Cause cause, int node) {
    return OF_GROUP | cause << 16 | (first + rank) << 8 | (node * node_size + rank);
  };
  const auto failure_at = [&](int peer) {
    return &reinterpret_cast<SignalsFor<1>*>(scratch.at[peer])->failure;
  };
  const auto header_for = [&](int node) { return reinterpret_cast<Header*>(boxes.row(node)); };
  uint64* const host_status = reinterpret_cast<uint64*>(status.data);

  // An abort can cut off a message whose header has come, so the host says if there was one.
  const bool was_aborted = is_after && load_relaxed(host_status + 1);
  uint32 found = !is_after && refusal ? blame(static_cast<Cause>(refusal), node) : 0;
  for (int sender = lane; is_after && sender < nodes; sender += WARP_SIZE) {
    const Header header = *header_for(sender);
    *header_for(sender) = {};
    uint32 sign = 0;
    if (!header.is_there)
      sign = (sender == node ? ALL_SILENT : PEER_SILENT) << EVIDENCE_SHIFT | blame(SILENT, sender);
    else if (header.failure)
      sign = REPORTED << EVIDENCE_SHIFT | header.failure;
    else if (header.signature != own_signature)
      sign = OUT_OF_STEP << EVIDENCE_SHIFT | blame(OTHER_CALL, sender);
    if (sign > found) found = sign;
  }
  if (!found && was_aborted) found = ABORTED << EVIDENCE_SHIFT | blame(SILENT, node);
  found = warp_max(found) % (1 << EVIDENCE_SHIFT);

  // An earlier failure stands, be it this op's or another's.
  uint32 failure = ws::shuffle<uint32>(load_relaxed(failure_at(rank)), 0);
  if (!failure && found) {
    const uint32 earlier = ws::shuffle<uint32>(load_relaxed(host_status), 0);
    failure = earlier ? earlier : found;
    if (lane < node_size) store_relaxed(failure_at(lane), failure);
  }
  if (failure && lane == 0) store_relaxed(host_status, failure);

  if (failure && !(failure & OF_GROUP)) failure += OF_GROUP | first << 8 | first;
  for (int receiver = lane; !is_after && receiver < nodes; receiver += WARP_SIZE)
    *header_for(receiver) = {true, own_signature, failure};
  if (lane == 0)
    store_relaxed(reinterpret_cast<uint64*>(mark.data), is_after ? 0 : nanoseconds() | 1);
}
