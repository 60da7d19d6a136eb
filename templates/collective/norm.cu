// clang-format off
/* warpsmith
format = 1
kernel = "all_reduce_norm"
about = "all-reduce, residual add, RMSNorm and, if asked, a cast to FP8"

[parameters]
RANKS = { type = "int", min = 1, max = 16, about = "ranks of the group" }
#include "collective/sum_parameters.toml"
PACKETS = { type = "bool", about = "flags travel among the data, in place of barriers" }

[arguments]
#include "include/signal_arguments.toml"
input = "View<const DTYPE>"
residual = "View<DTYPE>"
weight = "View<const DTYPE>"
weight_offset = "fp32"
epsilon = "fp32"
out = "View<uint8>"
out_scales = "View<fp32>"
scaling = "int32"
tokens = "int32"
hidden = "int32"
slice = "int32"
inbox = "Symmetric"
inbox_is_free = "int32"
staging = "Symmetric"
*/
#include "collective/boxes.cuh"
#include "collective/norm.cuh"

constexpr int RANKS = {{RANKS}};
constexpr bool PACKETS = {{PACKETS}};
using Element = {{DTYPE}};
using Sum = SumOf<Element, {{ACCUMULATOR}}, PACKETS ? 2 : 4>;
// clang-format on

// What travels as one, and how many of those make a vector of the norm.
using Unit = Sum::Vec;
constexpr int UNITS = sizeof(Words) / sizeof(Unit), HELD = PER_THREAD * UNITS;
constexpr int STRETCH = Packets<RANKS>::STRETCH;
// Two ranks send each other all their terms, which is less than two hops would move.
constexpr bool IS_ONE_HOP = PACKETS && RANKS == 2;

WS_INLINE auto link_of(Call<RANKS>& call, const Symmetric& inbox, const Symmetric& staging) {
  if constexpr (PACKETS)
    return Packets<RANKS>(call);
  else
    return Boxes<RANKS>{inbox, staging, call.rank};
}

// The sum of all ranks' terms from a `slot` on.
template <class Link>
WS_INLINE Unit sum_terms(const Link& link, int slot) {
  constexpr int BATCH = ws::min(RANKS, RANKS <= MAX_POLLED ? MAX_POLLED : 4);
  Sum sum;
#pragma unroll 1
  for (int first = 0; first < RANKS; first += BATCH) {
    const auto terms = link.template receive_all<BATCH>(
        [&](int i) { return slot + ws::min(first + i, RANKS - 1) * STRETCH; });
#pragma unroll
    for (int i = 0; i < BATCH; ++i)
      if (first + i < RANKS) sum.add(terms.at[i]);
  }
  return sum.result();
}

template <class Link, class Slot>
WS_INLINE Vector<Unit, HELD> receive_sums(const Link& link, Slot slot) {
  if constexpr (PACKETS)
    return link.template receive_all<HELD>(slot);
  else
    return link.template receive_shared<HELD>(slot);
}

WS_INLINE Unit unit_of(const Row& row, int i) {
  Unit unit;
#pragma unroll
  for (int word = 0; word < 4 / UNITS; ++word)
    unit.at[word] = row.at[i / UNITS].at[i % UNITS * 2 + word];
  return unit;
}

WS_INLINE void set_unit(Row& row, int i, const Unit& unit) {
#pragma unroll
  for (int word = 0; word < 4 / UNITS; ++word)
    row.at[i / UNITS].at[i % UNITS * 2 + word] = unit.at[word];
}

// Among the block's. Neighbouring threads have neighbouring units, so that whole lines travel.
WS_INLINE uint32 unit_index(int row, int i) { return row * HELD * thread_count() + vector_of(i); }

// A block has whole rows, so that it needs no other for the norm. The ranks take turns to sum their
// stretches, which gives each rank a `slice` of the block's units, and send the sums to all.
// clang-format off
extern "C" __global__ void __launch_bounds__(1024, 1) all_reduce_norm({{arguments}}) {
  // clang-format on
  Call<RANKS> call(scratch, status, rank, signature, deadline_ms, flagged_words);
  const auto link = link_of(call, inbox, staging);
  const int each = tokens / block_count(), spare = tokens % block_count();
  const int first = block_index() * each + ws::min(block_index(), spare),
            rows = each + (block_index() < spare);
  // Each block has slots for the terms of its slice, and as many for all its sums. Packets have one
  // area for both.
  const int terms = (1 + PACKETS) * block_index() * slice * RANKS,
            sums = terms + PACKETS * slice * RANKS;
  const Norm<Element> norm(hidden, weight, weight_offset, epsilon);
  for_each_vector([&](int, int vector) {
    if (rows > 0) prefetch(input.row(first) + norm.column(vector));
    if (rows > 0) prefetch(residual.row(first) + norm.column(vector));
  });

  const bool sends_at_once = PACKETS || inbox_is_free;
  if (sends_at_once) call.announce();
  if (!sends_at_once && !call.enter()) return;
#pragma unroll 1
  for (int row = 0; row < rows; ++row) {
    const Row own = norm.read(input.row(first + row));
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      const uint32 unit = unit_index(row, i),
                   index = unit / (STRETCH * RANKS) * STRETCH + unit % STRETCH;
      if (IS_ONE_HOP)
        link.send(1 - rank, sums + unit, unit_of(own, i));
      else
        link.send(unit / STRETCH % RANKS, terms + link.slot_of(rank, index), unit_of(own, i));
    }
  }
  if (sends_at_once) call.await_announcements();
  if (!PACKETS && !call.sync_ranks()) return;

  // After a wait that has failed, a thread goes on with whatever it has, as its block needs it.
#pragma unroll 1
  for (int index = thread_index();
       !IS_ONE_HOP && link.slot_of(rank, index) < rows * HELD * thread_count();
       index += thread_count())
    link.send_to_all(sums + link.slot_of(rank, index),
                     sum_terms(link, terms + link.slot_of(0, index)));
  if (!PACKETS && !call.sync_ranks()) return;

  Row sum = {}, before = {};
  const auto fetch = [&](int row) {
    before = norm.read(residual.row(first + row));
    if (IS_ONE_HOP) sum = norm.read(input.row(first + row));
    const auto units = receive_sums(link, [&](int i) { return sums + unit_index(row, i); });
#pragma unroll
    for (int i = 0; i < HELD; ++i) {
      Sum both;
      both.add(unit_of(sum, i));
      both.add(units.at[i]);
      set_unit(sum, i, IS_ONE_HOP ? both.result() : units.at[i]);
    }
  };
  // Plain vectors are fetched a row ahead. Packets need those registers for their flags.
  if (!PACKETS && rows > 0) fetch(0);
#pragma unroll 1
  for (int row = 0; row < rows; ++row) {
    if (PACKETS) fetch(row);
    const Row added = norm.add(sum, before, residual.row(first + row));
    if (!PACKETS && row + 1 < rows) fetch(row + 1);
    const Statistics statistics = norm.reduce(added, row % 2, scaling == BY_ROW);
    if (row + 1 == rows) ws::pdl_launch_dependents();
    norm.write(added, statistics, out.row(first + row), out_scales, first + row,
               static_cast<Scaling>(scaling));
  }
  call.finish<!PACKETS>();
}
