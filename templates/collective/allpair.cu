// clang-format off
/* warpsmith
format = 1
kernel = "allpair"
about = "all-reduce in one hop: each rank sends all its packets to every other"

[parameters]
RANKS = { type = "int", min = 1, max = 16, about = "ranks of the group" }
#include "collective/sum_parameters.toml"
MULTICAST = { type = "bool", default = false, about = "one store reaches all ranks" }

[arguments]
#include "include/signal_arguments.toml"
input = "View<const uint8>"
out = "View<uint8>"
bytes = "int32"
*/
#include "collective/packets.cuh"

constexpr int RANKS = {{RANKS}};
using Sum = SumOf<{{DTYPE}}, {{ACCUMULATOR}}, 2>;
// clang-format on

WS_INLINE void send(const Symmetric& scratch, const Packets<RANKS>& packets, int slot,
                    const Payload& payload) {
  // clang-format off
{{#if MULTICAST}}
  Packet* everywhere = reinterpret_cast<Packet*>(scratch.everywhere + Call<RANKS>::SIGNAL_BYTES) + packets.place(slot);
  store_everywhere(&everywhere->at[0], packets.wrap(payload).at[0]);
  store_everywhere(&everywhere->at[1], packets.wrap(payload).at[1]);
{{else}}
  packets.send_to_others(slot, payload);
{{/if}}
  // clang-format on
}

// clang-format off
extern "C" __global__ void __launch_bounds__(1024, 1) allpair({{arguments}}) {
  // clang-format on
  Call<RANKS> call(scratch, status, rank, signature, deadline_ms, flagged_words);
  call.announce();
  const Packets<RANKS> packets(call);
  const Span<2> from(input.data, bytes), to(out.data, bytes);
  const int count = from.vectors();

  for_each_index(count, [&](int index) {
    send(scratch, packets, packets.slot_of(rank, index), from.read(index));
  });
  call.await_announcements();
  for_each_index(count, [&](int index) {
    Payload payload = from.read(index);
    if (packets.receive_sum<Sum>(index, payload)) to.write(index, payload);
  });
  call.finish();
}
