// clang-format off
/* warpsmith
format = 1
kernel = "packet"
about = "all-reduce in two hops: each rank sums the packets of one slice, and sends the sums"

[parameters]
RANKS = { type = "int", min = 1, max = 16, about = "ranks of the group" }
DTYPE = { type = "dtype", one_of = ["bf16", "fp16", "fp32", "int32", "uint8", "e4m3fn", "e4m3fnuz", "e4m3b15"], default = "bf16", about = "type of the elements" }
ACCUMULATOR = { type = "dtype", default = "fp32", about = "what a running sum of floats is rounded to" }

[arguments]
scratch = "Symmetric"
status = "View<int64>"
rank = "int32"
signature = "int32"
deadline_ms = "int32"
shares_gpu = "int32"
flagged_words = "int32"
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
  Call<RANKS> call(scratch, status, rank, signature, deadline_ms, shares_gpu, flagged_words);
  call.announce();
  const Packets<RANKS> packets(call);
  const Span<2> from(input.data, bytes), to(out.data, bytes);
  const int count = from.pieces(), slice = ceil_div(count, RANKS);
  const int first = rank * slice;
  // The slots of the sums follow those of the terms.
  const int sums = packets.slot_of(0, ceil_div(slice, packets.STRETCH) * packets.STRETCH);

  for_each_index(count, [&](int index) {
    const int owner = index / slice;
    if (owner != rank) packets.send(owner, packets.slot_of(rank, index % slice), from.read(index));
  });
  call.await_announcements();
  for_each_index(lesser(slice, count - first), [&](int index) {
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
