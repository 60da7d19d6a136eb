"""Dispatch and combine of `deep_ep.ElasticBuffer`, and their handle."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import torch
import warpsmith
from torch import Tensor
from warpsmith import ep
from warpsmith._allocate import padded
from warpsmith._torch import Operand, joined, pair
from warpsmith.compat._ranks import round_up
from warpsmith.compat._upstream import refuse_given

from .streams import run_on
from .throughput import BYTES_ON_ONE_NODE, BYTES_ON_SEVERAL, Exchanges
from .utils.event import EventHandle, EventOverlap

# For a buffer that leaves the rest to other kernels, and for one that does not.
_FEW_SMS, _ENOUGH_SMS = 24, 64


class EPHandle:
    """What a dispatch leaves, under DeepEP's names."""

    def __init__(
        self, layout: ep.Layout, topk_idx: Tensor, experts: int, alignment: int, most: int, sms: int
    ) -> None:
        self._layout, self.topk_idx, self.num_experts = layout, topk_idx, experts
        self.expert_alignment, self.num_max_tokens_per_rank, self.num_sms = alignment, most, sms
        self.do_expand, self.dst_buffer_slot_idx = layout._is_expanded, layout._places
        self.num_recv_tokens_per_expert_list = [
            round_up(it, alignment) for it in layout.host_counts or ()
        ]
        self.num_unaligned_recv_tokens_per_expert = layout.counts
        ends, group = layout.ends, layout._group
        is_padded = alignment > 1 and not self.do_expand
        self.psum_num_recv_tokens_per_expert = ends + -ends % alignment if is_padded else ends
        ends = layout.rank_ends
        if group.nodes > 1:
            # Senders count by their place in their node.
            rows = ends.diff(prepend=ends.new_zeros(1)).view(group.nodes, -1)
            ends = rows.sum(0).cumsum(0, dtype=torch.int32)
        self.psum_num_recv_tokens_per_scaleup_rank = ends
        self._event = EventOverlap()

    @cached_property
    def num_recv_tokens(self) -> int:
        """The most that there can be, if the dispatch did not wait for the GPU."""
        if self._layout.host_counts is None:
            return self._layout._group.size * self.num_max_tokens_per_rank
        return int(self._layout.rank_ends[-1]) if self.do_expand else self._layout.rows

    @property
    def num_expanded_tokens(self) -> int:
        return self._layout.rows

    @cached_property
    def recv_src_metadata(self) -> Tensor:
        """For each token: its number among all ranks', -1, and the expanded row of each slot."""
        self._event.finish()
        index = self._layout.row_index()
        senders, tokens = (index >= 0).any(-1).nonzero().unbind(1)
        metadata = index.new_full((self.num_recv_tokens, 2 + self.topk_idx.shape[1]), -1)
        metadata[: len(tokens), 0] = senders * self.num_max_tokens_per_rank + tokens
        if self.do_expand:
            metadata[: len(tokens), 2:] = index[senders, tokens]
        return metadata


class ElasticThroughputMethods:
    """The part of `ElasticBuffer` that serves expert parallelism."""

    num_max_tokens_per_rank: int
    prefer_overlap_with_compute: bool
    _group: warpsmith.Group
    _stream: torch.cuda.Stream | None
    _throughput: Exchanges

    @staticmethod
    def get_buffer_size_hint(group: Any, *sizes: object, **named: object) -> int:
        """It does not depend on the sizes."""
        return BYTES_ON_ONE_NODE if group.size() <= 8 else BYTES_ON_SEVERAL

    @staticmethod
    def capture() -> EventHandle:
        return EventHandle()

    def get_comm_stream(self) -> torch.cuda.Stream | None:
        return self._stream

    def get_theoretical_num_sms(
        self, num_experts: int, num_topk: int, *_: float, **__: float
    ) -> int:
        return _FEW_SMS if self.prefer_overlap_with_compute else _ENOUGH_SMS

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        """NCCL has the queue pairs."""
        return 0

    def dispatch(
        self,
        x: Operand,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Any = None,
        previous_event_before_epilogue: Any = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
        **later: object,
    ) -> tuple[Operand, Tensor | None, Tensor | None, EPHandle, EventOverlap]:
        refuse_given(**later)
        if handle is not None:
            sizes = num_experts, num_max_tokens_per_rank, expert_alignment
            _require_same(handle, topk_idx, do_cpu_sync, bool(do_expand), sizes)
            num_experts, num_sms = handle.num_experts, num_sms or handle.num_sms
        elif topk_idx is None or num_experts is None:
            raise ValueError("topk_idx and num_experts: are needed without a handle")
        exchange, stats = self._exchange(num_experts, num_sms), cumulative_local_expert_recv_stats

        def lay_out(ids: Tensor) -> EPHandle:
            most, alignment = (
                num_max_tokens_per_rank or self.num_max_tokens_per_rank,
                expert_alignment or 1,
            )
            waits = do_cpu_sync is None or bool(do_cpu_sync)
            # With fewer experts than slots, distinct ids need fewer rows.
            local = num_experts // self._group.size
            rows = self._group.size * most * min(local, ids.shape[-1]) + local * (alignment - 1)
            layout = exchange.layout(
                ids,
                expand=bool(do_expand),
                alignment=alignment,
                max_tokens=None if waits else most,
                capacity=round_up(rows, alignment) if do_expand and not waits else None,
            )
            kept = ids.clone() if do_handle_copy else ids
            return EPHandle(layout, kept, num_experts, alignment, most, num_sms)

        def call() -> tuple[ep.Received, EPHandle, object]:
            _await(previous_event_before_epilogue)
            own = handle or lay_out(topk_idx)
            out = _new_rows(x, own._layout.rows, use_tma_aligned_col_major_sf, do_zero_padding)
            got = exchange.dispatch(x, own._layout, topk_weights, out=out)
            if do_zero_padding and own.do_expand and got.weights is not None:
                got.weights.masked_fill_(_is_padding(own), 0)
            if stats is not None:
                stats.add_(own._layout.counts)
            return got, own, tuple(vars(own).values())

        used = x, topk_idx, topk_weights, stats
        (got, own, _), event = run_on(
            self._stream, call, used, previous_event, async_with_compute_stream
        )
        own._event = EventOverlap(event.event)
        return *got, own, event

    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor, Tensor] | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Any = None,
        previous_event_before_epilogue: Any = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        **later: object,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        refuse_given(**later)
        exchange = self._exchange(_require(handle).num_experts, num_sms or handle.num_sms)

        def call() -> tuple[Tensor, Tensor | None]:
            _await(previous_event_before_epilogue)
            return exchange._combine(
                x, handle._layout, topk_weights, () if bias is None else bias, None
            )

        used = x, topk_weights, bias
        sums, event = run_on(self._stream, call, used, previous_event, async_with_compute_stream)
        return *sums, event

    def _exchange(self, experts: int, sms: int) -> ep.ThroughputExchange:
        usual = _FEW_SMS if self.prefer_overlap_with_compute else None
        return self._throughput.get(experts, sms or usual)


def _require(handle: object) -> EPHandle:
    if not isinstance(handle, EPHandle):
        raise ValueError("handle: must be one that a dispatch returned")
    return handle


def _require_same(
    handle: EPHandle,
    ids: Tensor | None,
    waits: bool | None,
    is_expanded: bool,
    sizes: tuple[int | None, ...],
) -> None:
    if ids is not None or waits:
        raise ValueError("topk_idx and do_cpu_sync: cannot be given with a handle")
    if is_expanded != _require(handle).do_expand:
        raise ValueError(f"do_expand: must be {handle.do_expand}, as for the handle")
    for name, given in zip(
        ("num_experts", "num_max_tokens_per_rank", "expert_alignment"), sizes, strict=True
    ):
        if given not in (None, getattr(handle, name)):
            raise ValueError(
                f"{name}: must be {getattr(handle, name)}, as for the handle, not {given}"
            )


def _await(event: Any) -> None:
    """A call has no separate epilogue, so it waits at its start."""
    if event is not None:
        event.current_stream_wait()


def _new_rows(x: Operand, rows: int, is_column_major: bool, is_zeroed: bool) -> Operand:
    values, scales = pair(x)
    values = values.new_empty((rows, values.shape[-1]))
    if scales is not None:
        shape = rows, scales.shape[-1]
        scales = (
            padded(scales, shape[::-1], scales.dtype).mT
            if is_column_major
            else scales.new_empty(shape)
        )
    for tensor in (values, scales) if is_zeroed else ():
        if tensor is not None:
            tensor.zero_()
    return joined(values, scales)


def _is_padding(handle: EPHandle) -> Tensor:
    layout = handle._layout
    rows = torch.arange(layout.rows, device=layout.ends.device, dtype=torch.int32)
    starts = layout.ends - layout.counts
    return rows >= layout.ends[torch.searchsorted(starts, rows, right=True) - 1]
