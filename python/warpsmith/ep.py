"""Expert parallelism: tokens go to the ranks of their experts, and the results come back.

With `L` experts on each rank, expert `e` lives on rank `e // L`. `moe.Layer` takes an `Exchange`
and does both around its experts. A `ThroughputExchange` sends a token once to each rank, and suits
prefill with experts of your own.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, overload

from . import _native
from ._allocate import new_operand, padded
from ._group import Group, lend, require_group
from ._links import link
from ._pending import Pending
from ._throughput import Layout, Received, ThroughputExchange
from ._torch import SCALE_BLOCK, Operand, pair, require_counts, torch, values_of

if TYPE_CHECKING:
    from torch import Tensor, dtype

__all__ = [
    "Dispatched",
    "Exchange",
    "Handle",
    "Layout",
    "Pending",
    "Received",
    "ThroughputExchange",
]

Cast = Literal["fp8", "fp8_rounded", "fp8_ue8m0"]
_STAMP = "_warpsmith_stamp"


class Handle(NamedTuple):
    """What a dispatch leaves for any number of combines. All ranks give that of one dispatch.

    Attributes:
        places: int32 [tokens, top_k], whose values are not for reading.
        runs: int64 [local experts, ranks]: the first row from each rank << 32 | their number.
    """

    places: Tensor
    runs: Tensor


class Dispatched(NamedTuple):
    """The rows of this rank's experts, in order of expert, then of sender, then of token.

    Attributes:
        rows: [local experts, ranks x max_tokens, hidden], or [capacity, hidden] if contiguous.
            Rows past the counts hold anything.
        counts: int32 [local experts]: what `gemm` takes as `counts`, or if contiguous as `ends`.
        sources: int32, for each row: its token's index on the rank that sent it.
    """

    rows: Operand
    counts: Tensor
    handle: Handle
    sources: Tensor


class Exchange:
    """One rank's buffers and kernels for dispatch and combine.

    All ranks make the same calls in the same order, though each with its own number of tokens,
    which may be zero. One rank's calls must not overlap on the device.

    Args:
        experts: Of all ranks.
        hidden: A multiple of 16.
        max_tokens: The most that a rank brings to a call. More fail the group.
        dtype: bfloat16 or float16.
        tp: Consecutive ranks that hold shards of the same experts.
        capacity: Makes room for only so many rows, in the contiguous form. More fail the group.
        node_capacity: Makes room for only so many of a rank's tokens to go to any one node, which
            shortens the messages between nodes. More fail the group.
        sms: The most multiprocessors to use.
        fused: Makes a layer run as one kernel, or as four, where it would choose by itself. With
            True the exchange takes much less memory, but offers nothing else. On several nodes
            the layer always runs in stages.

    Attributes:
        bytes: The device memory that it holds.
        capacity: The rows of the contiguous form. Unless it was given, no routing can pass it.
    """

    def __init__(
        self,
        group: Group,
        *,
        experts: int,
        top_k: int,
        hidden: int,
        max_tokens: int,
        dtype: dtype | str = "bfloat16",
        tp: int = 1,
        capacity: int | None = None,
        node_capacity: int | None = None,
        sms: int | None = None,
        fused: bool | None = None,
    ) -> None:
        self.group, self.top_k, self.tp = require_group(group), top_k, tp
        sizes = _sizes(
            dtype,
            fused,
            experts=experts,
            top_k=top_k,
            hidden=hidden,
            max_tokens=max_tokens,
            tp=tp,
            capacity=capacity,
            node_capacity=node_capacity,
            sms=sms,
        )
        self._native = _native.Exchange(group._native, group._like, sizes)
        self._link = link(self, group._like)
        self.bytes, self.capacity = self._native.bytes_and_capacity()
        self._local_experts = experts * tp // group.size
        element = torch().bfloat16 if "bf" in str(dtype).lower() else torch().float16
        forms = [] if fused else [self._native.area(it) for it in (capacity is not None, True)]
        self._areas = [lend(self._native, *form, element, group.device) for form in forms]
        self._fp8 = (
            torch().float8_e4m3fnuz
            if _native.takes_fnuz("device", group._like)
            else torch().float8_e4m3fn
        )

    @staticmethod
    def bytes_for(
        ranks: int,
        *,
        nodes: int = 1,
        experts: int,
        top_k: int,
        hidden: int,
        max_tokens: int,
        tp: int = 1,
        capacity: int | None = None,
        node_capacity: int | None = None,
        fused: bool | None = None,
    ) -> int:
        """The device memory that such an exchange will hold on each rank."""
        require_counts(1, ranks=ranks, nodes=nodes)
        sizes = _sizes(
            "bfloat16",
            fused,
            experts=experts,
            top_k=top_k,
            hidden=hidden,
            max_tokens=max_tokens,
            tp=tp,
            capacity=capacity,
            node_capacity=node_capacity,
            sms=None,
        )
        return _native.exchange_bytes(sizes, ranks, nodes)

    def set_bound(self, tokens: int) -> None:
        """Promises that no rank brings more tokens to later calls, a layer's included.

        They then send only that much between nodes. It starts at `max_tokens`. All ranks must set
        the same, and a CUDA graph keeps the bound that it was captured with.
        """
        require_counts(0, tokens=tokens)
        self._native.set_bound(tokens)

    def area(self, *, contiguous: bool = False) -> Tensor:
        """Where the experts can write their results so that a combine need not copy them.

        A combine of any other tensor overwrites it.
        """
        if not self._areas:
            raise ValueError("exchange: is for the fused layer, and offers nothing else")
        return self._areas[contiguous]

    @overload
    def dispatch(
        self,
        x: Operand,
        ids: Tensor,
        *,
        cast: Cast | None = ...,
        contiguous: bool = ...,
        out: Operand | None = ...,
        expert_map: Tensor | None = ...,
        invalid_ids: Tensor | None = ...,
        received: Tensor | None = ...,
        waited: Tensor | None = ...,
        masked: Tensor | None = ...,
        split: Literal[False] = ...,
    ) -> Dispatched: ...

    @overload
    def dispatch(
        self,
        x: Operand,
        ids: Tensor,
        *,
        cast: Cast | None = ...,
        contiguous: bool = ...,
        out: Operand | None = ...,
        expert_map: Tensor | None = ...,
        invalid_ids: Tensor | None = ...,
        received: Tensor | None = ...,
        waited: Tensor | None = ...,
        masked: Tensor | None = ...,
        split: Literal[True],
    ) -> Pending[Dispatched]: ...

    def dispatch(
        self,
        x: Operand,
        ids: Tensor,
        *,
        cast: Cast | None = None,
        contiguous: bool = False,
        out: Operand | None = None,
        expert_map: Tensor | None = None,
        invalid_ids: Tensor | None = None,
        received: Tensor | None = None,
        waited: Tensor | None = None,
        masked: Tensor | None = None,
        split: bool = False,
    ) -> Dispatched | Pending[Dispatched]:
        """Sends `x` [tokens, hidden], which may be an FP8 pair, to the experts of `ids`.

        Args:
            ids: int32, int64 or uint32 [tokens, top_k]. -1 is an unused slot. A repeated id gets
                one row.
            cast: To FP8 with a scale for each 128 channels: exact, rounded up to a power of two,
                or with four such exponents packed into each int32.
            contiguous: Rows without gaps. An exchange with a capacity has no other form.
            out: Where to write the rows. Allocated if not given. With gaps, it may be made for a
                lower `max_tokens`, the same on all ranks.
            expert_map: int32 [any]: the expert that serves each id, or -1 for none.
            invalid_ids: One int32, increased by the number of other ids that name no expert.
            received: int32 [local experts], to which each expert's rows are added.
            waited: int64 [ranks], increased by the nanoseconds waited for each rank of the node.
            masked: int32 [ranks]. A rank whose entry is not zero is left out, and one that misses
                the deadline gets a 1 there instead of failing the group. Only on one node.
            split: Only sends. Other work can run before the rest, but no call of this exchange.
        """
        if cast not in (None, "fp8", "fp8_rounded", "fp8_ue8m0"):
            raise ValueError(f"cast: must be fp8, fp8_rounded or fp8_ue8m0, not {cast!r}")
        like, int32 = values_of("x", x), torch().int32
        if out is None:
            out = self._new_rows(like, cast, self.area(contiguous=contiguous).shape)
        handle = Handle(
            like.new_empty((*like.shape[:1], self.top_k), dtype=int32),
            like.new_empty((self._local_experts, self.group.size), dtype=torch().int64),
        )
        counts = like.new_empty(self._local_experts, dtype=int32)
        sources = like.new_empty(values_of("out", out).shape[:-1], dtype=int32)
        optional = expert_map, invalid_ids, sources, received, waited, masked
        flags = cast == "fp8_rounded", split
        # A handle has just its two fields, so its stamp goes wherever its runs do.
        stamp = vars(handle.runs)[_STAMP] = like.new_empty(1, dtype=int32)
        results = pair(out), counts, (*handle, stamp)
        half = self._native.dispatch((pair(x), ids), results, optional, flags)
        result = Dispatched(out, counts, handle, sources)
        return Pending(half, self.group._like, result, (x, ids, optional)) if split else result

    def _new_rows(self, like: Tensor, cast: Cast | None, shape: Sequence[int]) -> Operand:
        if cast != "fp8_ue8m0":
            return new_operand(like, shape, self._fp8 if cast else like.dtype)
        *lead, rows, hidden = shape
        words = padded(like, (*lead, -(-hidden // (4 * SCALE_BLOCK)), rows), torch().int32)
        return like.new_empty(shape, dtype=self._fp8), words.mT

    @overload
    def combine(
        self,
        rows: Tensor,
        weights: Tensor | None,
        handle: Handle,
        *,
        out: Operand | None = ...,
        shared: Tensor | None = ...,
        waited: Tensor | None = ...,
        masked: Tensor | None = ...,
        split: Literal[False] = ...,
    ) -> Operand: ...

    @overload
    def combine(
        self,
        rows: Tensor,
        weights: Tensor | None,
        handle: Handle,
        *,
        out: Operand | None = ...,
        shared: Tensor | None = ...,
        waited: Tensor | None = ...,
        masked: Tensor | None = ...,
        split: Literal[True],
    ) -> Pending[Operand]: ...

    def combine(
        self,
        rows: Tensor,
        weights: Tensor | None,
        handle: Handle,
        *,
        out: Operand | None = None,
        shared: Tensor | None = None,
        waited: Tensor | None = None,
        masked: Tensor | None = None,
        split: bool = False,
    ) -> Operand | Pending[Operand]:
        """For each token, its experts' `rows` summed by `weights` in float32, plus `shared`.

        Args:
            rows: In the form of the dispatch's. Unless it is `area()`, it is first copied there.
            weights: [tokens, top_k], float32 or of the rows' type. Without them each is 1.
            out: [tokens, hidden]; it may be FP8 with one scale. Allocated if not given.
            waited, masked, split: As for `dispatch`.
        """
        if not isinstance(handle, Handle):
            raise TypeError(f"handle: must be that of a dispatch, not {type(handle).__name__}")
        if out is None:
            out = values_of("rows", rows).new_empty((handle.places.shape[0], *rows.shape[-1:]))
        stamped = *handle, getattr(handle.runs, _STAMP, None)
        given, optional = (rows, weights, stamped), (shared, waited, masked)
        half = self._native.combine(given, pair(out), optional, split)
        return Pending(half, self.group._like, out, (given, optional)) if split else out


def _sizes(dtype: dtype | str, fused: bool | None, **counts: int | None) -> dict[str, object]:
    for name, count in counts.items():
        if count is not None or name not in ("capacity", "node_capacity", "sms"):
            require_counts(1, **{name: count})
    return {**counts, "dtype": str(dtype), "fused": fused}
