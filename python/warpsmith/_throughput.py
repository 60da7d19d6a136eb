"""The high-throughput exchange: each token goes once to each rank that has one of its experts."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from . import _native
from ._group import Group, require_group
from ._torch import Operand, joined, pair, require_counts, torch, values_of

if TYPE_CHECKING:
    from torch import Tensor, dtype

# As in ep/throughput/layout.cuh.
_MOST_TOKENS, _RANK_ENDS = 1, 2


class Layout:
    """Where the rows of a routing lie. `ThroughputExchange.layout` makes one.

    It serves any number of dispatches and combines. All ranks give that of the same call.

    Attributes:
        rows: Of the tensors that a dispatch gives and a combine takes.
        host_counts: `counts` as a list, or None if the layout did not wait for the GPU.
    """

    def __init__(self, group: Group, local_experts: int, places: Tensor, table: Tensor) -> None:
        self.rows, self._max_tokens, self._is_expanded = 0, 0, False
        self.host_counts: list[int] | None = None
        self._group, self._places, self._table = group, places, table
        self._index: Tensor | None = None
        self._counts = _RANK_ENDS + group.size
        self._ends, self._tokens = self._counts + local_experts, self._counts + 2 * local_experts

    @property
    def rank_ends(self) -> Tensor:
        """int32 [ranks]: where each sender's rows end, unless they are expanded."""
        return self._table[_RANK_ENDS : self._counts]

    @property
    def counts(self) -> Tensor:
        """int32 [local experts]: the slots that name each."""
        return self._table[self._counts : self._ends]

    @property
    def ends(self) -> Tensor:
        """int32 [local experts]: where each one's rows end, if they are expanded."""
        return self._table[self._ends : self._tokens]

    def row_index(self) -> Tensor:
        """After a dispatch, the row of each rank's tokens, or -1: int32 [ranks, most tokens, 1].

        If rows are expanded, the last dimension is top_k.
        """
        ranks, index = self._group.size, self._dispatched_index()
        tokens = self._table[self._tokens : self._tokens + ranks, None]
        exists = torch().arange(self._max_tokens, device=index.device) < tokens
        return index[:ranks].where(exists[..., None], -1)

    def _top_k(self) -> int:
        return int(self._places.shape[1]) // 3

    def _new_index(self) -> Tensor:
        senders = self._group.size + self._group.nodes
        width = self._top_k() if self._is_expanded else 1
        return self._table.new_empty((senders, self._max_tokens, width))

    def _dispatched_index(self) -> Tensor:
        if self._index is None:
            raise ValueError("layout: must have been given to a dispatch first")
        return self._index


class Received(NamedTuple):
    """What a high-throughput dispatch gives.

    Attributes:
        rows: [layout.rows, hidden], with scales if the tokens had any.
        ids: int64 [layout.rows, top_k]: each slot's expert among this rank's, or -1. Expanded rows
            have none.
        weights: If any were sent: [layout.rows, top_k] with 0 where the id is -1, or
            [layout.rows] for expanded rows.
    """

    rows: Operand
    ids: Tensor | None
    weights: Tensor | None


class ThroughputExchange:
    """One rank's staging area and kernels, which serve any number of tokens of any size.

    All ranks make the same calls in the same order, though each with its own number of tokens,
    which may be zero. One rank's calls must not overlap on the device.

    Args:
        experts: Of all ranks.
        dtype: Of the rows that are combined: bfloat16 or float16.
        sms: The most multiprocessors to use.
        scratch_bytes: The most device memory to take. One node needs at most 16 MiB.

    Attributes:
        bytes: The device memory that it holds.
    """

    def __init__(
        self,
        group: Group,
        *,
        experts: int,
        dtype: dtype | str = "bfloat16",
        sms: int | None = None,
        scratch_bytes: int = 128 << 20,
    ) -> None:
        counts = {"experts": experts, "scratch_bytes": scratch_bytes}
        require_counts(1, **counts, sms=1 if sms is None else sms)
        self.group, settings = require_group(group), {**counts, "dtype": str(dtype), "sms": sms}
        self._native = _native.ThroughputExchange(group._native, group._like, settings)
        self.bytes, self._table_len = self._native.bytes_and_table_len()
        self._local_experts = experts // group.size

    def layout(
        self,
        ids: Tensor,
        *,
        expand: bool = False,
        alignment: int = 1,
        max_tokens: int | None = None,
        capacity: int | None = None,
    ) -> Layout:
        """Tells every rank what it will get, and waits for the GPU to learn the number of rows.

        Args:
            ids: int32, int64 or uint32 [tokens, top_k]. One that names no expert is an unused slot.
            expand: Gives each slot a row, in order of expert, then of sender, then of token. By
                default each token has one, in order of sender and then of token.
            alignment: Each expert's expanded rows start at a multiple of it.
            max_tokens: Promises that no rank brings more. Nothing then waits for the GPU, so the
                calls can be captured in a graph, and there are rows for any routing.
            capacity: With `max_tokens`, makes only so many rows. More fail the group.
        """
        if values_of("ids", ids).dim() != 2:
            raise ValueError(f"ids: must be [tokens, top_k], not of shape {list(ids.shape)}")
        require_counts(1, alignment=alignment)
        limits = {"max_tokens": max_tokens, "capacity": capacity}
        require_counts(0, **{name: it for name, it in limits.items() if it is not None})
        if max_tokens is None and capacity is not None:
            raise ValueError("capacity: needs max_tokens")
        if max_tokens is None and ids.is_cuda and torch().cuda.is_current_stream_capturing():
            raise ValueError("max_tokens: must be given while a graph is captured")
        (tokens, top_k), int32 = ids.shape, torch().int32
        places = ids.new_empty((tokens, 3 * top_k), dtype=int32)
        table = ids.new_empty(self._table_len, dtype=int32)
        self._native.lay_out(ids, alignment, places, table)

        layout = Layout(self.group, self._local_experts, places, table)
        if max_tokens is None:
            head = table[: layout._tokens].tolist()
            self.group.check()
            max_tokens, layout.host_counts = head[_MOST_TOKENS], head[layout._counts : layout._ends]
            rows = head[-1] if expand else head[layout._counts - 1]
        else:
            rows = self.group.size * max_tokens
            rows = rows * top_k + self._local_experts * (alignment - 1) if expand else rows
        rows += -rows % alignment if expand else 0
        layout.rows = rows if capacity is None else capacity
        layout._max_tokens, layout._is_expanded = max_tokens, expand
        return layout

    def dispatch(
        self,
        x: Operand,
        layout: Layout,
        weights: Tensor | None = None,
        *,
        out: Operand | None = None,
    ) -> Received:
        """Sends `x` [tokens, hidden] as it is. Rows that nobody has sent hold anything.

        Args:
            x: Of any type, with rows of a multiple of 16 bytes. It may be a pair with float32 or
                int32 scales [tokens, any].
            weights: float32 [tokens, top_k].
            out: Where to write the rows. Allocated if not given.
        """
        like, (_, scales) = values_of("x", x), pair(x)
        rows, slots = _require_layout(layout).rows, (layout._top_k(),)
        if out is None:
            new_scales = None if scales is None else scales.new_empty((rows, *scales.shape[1:]))
            out = joined(like.new_empty((rows, *like.shape[1:])), new_scales)
        _require_rows("out", values_of("out", out), layout)
        ids = None if layout._is_expanded else like.new_empty((rows, *slots), dtype=torch().int64)
        got = _new_weights(weights, (rows,) if layout._is_expanded else (rows, *slots))
        index = layout._new_index() if layout._index is None else layout._index
        fields = layout._places, layout._table, index, layout._is_expanded
        self._native.dispatch(x, fields, out, ids, _both(weights, got))
        layout._index = index
        return Received(out, ids, got)

    def combine(
        self,
        rows: Tensor,
        layout: Layout,
        *,
        bias: Tensor | Sequence[Tensor] = (),
        out: Tensor | None = None,
    ) -> Tensor:
        """For each token, the sum of its `rows` on all ranks. The experts apply the weights.

        Args:
            rows: [layout.rows, any multiple of 8], in the order of the dispatch.
            bias: One or two [tokens, hidden] that each sum starts from.
            out: [tokens, hidden]. Allocated if not given.
        """
        return self._combine(rows, layout, None, bias, out)[0]

    def _combine(
        self,
        rows: Tensor,
        layout: Layout,
        weights: Tensor | None,
        bias: Tensor | Sequence[Tensor],
        out: Tensor | None,
    ) -> tuple[Tensor, Tensor | None]:
        """Also adds up weights, as DeepEP's backward pass does."""
        _require_rows("rows", values_of("rows", rows), _require_layout(layout))
        biases = list(bias) if isinstance(bias, (tuple, list)) else [bias]
        if len(biases) > 2:
            raise ValueError(f"bias: may be two tensors, not {len(biases)}")
        tokens = layout._places.shape[0]
        out = rows.new_empty((tokens, *rows.shape[1:])) if out is None else out
        sums = _new_weights(weights, (tokens, layout._top_k()))
        fields = layout._places, layout._table, layout._dispatched_index(), layout._is_expanded
        self._native.combine(rows, fields, out, biases, _both(weights, sums))
        return out, sums


def _require_layout(layout: Layout) -> Layout:
    if not isinstance(layout, Layout):
        raise TypeError(f"layout: must be an ep.Layout, not {type(layout).__name__}")
    return layout


def _require_rows(name: str, tensor: Tensor, layout: Layout) -> None:
    if tensor.shape[:1] != (layout.rows,):
        raise ValueError(f"{name}: must have {layout.rows} rows, not shape {list(tensor.shape)}")


def _new_weights(given: Tensor | None, shape: Sequence[int]) -> Tensor | None:
    return None if given is None else values_of("weights", given).new_empty(shape)


def _both(sent: Tensor | None, written: Tensor | None) -> tuple[Tensor, Tensor] | None:
    return None if sent is None or written is None else (sent, written)
