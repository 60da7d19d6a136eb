// clang-format off
/* warpsmith
format = 1
kernel = "packet"
about = "all-reduce in two hops: each rank sums the packets of one slice, and sends the sums"

[parameters]
RANKS = { type = "int", min = 1, max = 16, about = "ranks of the group" }
#include "collective/sum_parameters.toml"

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

// clang-format off
extern "C" __global__ void __launch_bounds__(1024, 1) packet({{arguments}}) {
  // clang-format on
  Call<RANKS> call(scratch, status, rank, signature, deadline_ms, flagged_words);
  call.announce();
  const Packets<RANKS> packets(call);
  const Span<2> from(input.data, bytes), to(out.data, bytes);
  const int count = from.vectors(), slice = ceil_div(count, RANKS);
  const int first = rank * slice;
  // The slots of the sums follow those of the terms.
  const int sums = packets.slot_of(0, ceil_div(slice, packets.STRETCH) * packets.STRETCH);

  for_each_index(count, [&](int index) {
    const int owner = index / slice;
    if (owner != rank) packets.send(owner, packets.slot_of(rank, index % slice), from.read(index));
  });
  call.await_announcements();
  for_each_index(ws::min(slice, count - first), [&](int index) {
    Payload payload = from.read(first + index);
    if (!packets.receive_sum<Sum>(index, payload)) return;
    packets.send_to_others(sums + first + index, payload);
    to.write(first + index, payload);
  });
  for_each_index(count, [&](int index) {
    const int owner = index / slice;
    Payload payload;
    if (owner != rank && packets.receive(owner, sums + index, payload)) to.write(index, payload);
  });
  call.finish();
}
