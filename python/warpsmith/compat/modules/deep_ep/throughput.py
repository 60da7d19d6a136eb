"""The high-throughput methods of `deep_ep.Buffer`, and their `Config`."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import warpsmith
from torch import Tensor
from warpsmith import ep
from warpsmith._torch import Operand, joined, pair
from warpsmith.compat._ranks import round_up
from warpsmith.compat._upstream import refuse, refuse_given

from .streams import run_on
from .utils.event import EventOverlap

_LAYOUT = warpsmith.Kernel(Path(__file__).with_name("layout.cu"))
_BLOCK = 32
_MOST_SLOTS = 32
# What an `ep.ThroughputExchange` takes.
BYTES_ON_ONE_NODE, BYTES_ON_SEVERAL = 16 << 20, 128 << 20


@dataclass
class Config:
    """Only `num_sms` counts: the exchange sizes its rounds by itself."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return BYTES_ON_ONE_NODE

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        return 0 if num_ranks <= 8 else BYTES_ON_SEVERAL - BYTES_ON_ONE_NODE


class Exchanges:
    """A buffer's exchanges. Each is made at its first use, which waits for all ranks."""

    def __init__(self, group: warpsmith.Group) -> None:
        self._group = group
        self._made: dict[tuple[int, int | None], ep.ThroughputExchange] | None = {}

    def get(self, experts: int, sms: int | None) -> ep.ThroughputExchange:
        if self._made is None:
            raise RuntimeError("the buffer has been destroyed")
        if (experts, sms) not in self._made:
            self._made[experts, sms] = ep.ThroughputExchange(self._group, experts=experts, sms=sms)
        return self._made[experts, sms]

    def destroy(self) -> None:
        self._made = None


@dataclass
class _Handle:
    """Of DeepEP's tuple it has only the entry that says where each sender's rows end."""

    experts: int
    layout: ep.Layout

    def __getitem__(self, index: int) -> Tensor:
        ends, group = self.layout.rank_ends, self.layout._group
        if index != (0 if group.nodes == 1 else -4):
            refuse(f"entry {index} of a handle")
        if group.nodes > 1:
            return ends
        matrix = ends.new_full((group.size, group.size), -1)
        matrix[:, group.rank] = ends
        return matrix


class ThroughputMethods:
    """The part of `Buffer` that DeepEP calls its normal kernels."""

    num_sms: int
    _group: warpsmith.Group
    _stream: torch.cuda.Stream | None
    _throughput: Exchanges

    @classmethod
    def get_dispatch_config(cls, num_ranks: int) -> Config:
        return Config(cls.num_sms)

    @classmethod
    def get_combine_config(cls, num_ranks: int) -> Config:
        return Config(cls.num_sms)

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: Any = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor, EventOverlap]:
        ranks, nodes = self._group.size, self._group.nodes
        if num_experts < 1 or num_experts % ranks:
            raise ValueError(f"num_experts: must divide among {ranks} ranks, not be {num_experts}")

        def call() -> tuple[Tensor, ...]:
            counts = topk_idx.new_zeros(ranks + nodes + num_experts, dtype=torch.int32)
            parts = counts.split([ranks, nodes, num_experts])
            is_in_rank = topk_idx.new_empty((len(topk_idx), ranks), dtype=torch.bool)
            _LAYOUT[-(-len(topk_idx) // _BLOCK)](topk_idx, is_in_rank, *parts, BLOCK=_BLOCK)
            return *parts, is_in_rank

        results, event = run_on(self._stream, call, topk_idx, previous_event, async_finish)
        by_rank, by_node, by_expert, is_in_rank = results
        return by_rank, by_node if nodes > 1 else None, by_expert, is_in_rank, event

    def dispatch(
        self,
        x: Operand,
        handle: _Handle | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: Any = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
        **later: object,
    ) -> tuple[
        Operand, Tensor | None, Tensor | None, list[int] | None, _Handle | None, EventOverlap
    ]:
        """Tokens follow `topk_idx` if it is given, and else `is_token_in_rank`."""
        refuse_given(**later)
        if handle is not None and (topk_idx is not None or topk_weights is not None):
            raise ValueError("topk_idx and topk_weights: cannot be given with a handle")
        if handle is None and (is_token_in_rank is None or num_tokens_per_expert is None):
            raise ValueError(
                "is_token_in_rank and num_tokens_per_expert: are needed without a handle"
            )
        if expert_alignment < 1:
            raise ValueError(f"expert_alignment: must be at least 1, not {expert_alignment}")
        sms, (values, scales) = self._sms_of(config), pair(x)
        has_one_scale = scales is not None and scales.dim() == 1
        sent = joined(values, scales[:, None] if scales is not None and has_one_scale else scales)
        routing = topk_idx, is_token_in_rank, num_tokens_per_expert

        def call() -> tuple[ep.Received, ep.Layout, _Handle, list[int]]:
            own, counts = (
                (_require(handle), []) if handle else self._lay_out(*routing, num_worst_tokens, sms)
            )
            got = self._throughput.get(own.experts, sms).dispatch(sent, own.layout, topk_weights)
            return got, own.layout, own, counts

        used = x, routing, topk_weights
        (got, _, own, counts), event = run_on(
            self._stream, call, used, previous_event, async_finish
        )
        rows = (got.rows[0], got.rows[1][:, 0]) if has_one_scale else got.rows
        if handle is not None:
            return rows, None, None, None, None, event
        ids = None if topk_idx is None else got.ids
        return rows, ids, got.weights, [round_up(it, expert_alignment) for it in counts], own, event

    def combine(
        self,
        x: Tensor,
        handle: _Handle,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor, Tensor] | None = None,
        config: Config | None = None,
        previous_event: Any = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
        **later: object,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        refuse_given(**later)
        exchange = self._throughput.get(_require(handle).experts, self._sms_of(config))

        def call() -> tuple[Tensor, Tensor | None]:
            return exchange._combine(
                x, handle.layout, topk_weights, () if bias is None else bias, None
            )

        used = x, topk_weights, bias
        sums, event = run_on(self._stream, call, used, previous_event, async_finish)
        return *sums, event

    def _sms_of(self, config: Config | None) -> int:
        return (config or self).num_sms

    def _lay_out(
        self, ids: Tensor | None, is_in_rank: Tensor, by_expert: Tensor, worst: int, sms: int
    ) -> tuple[_Handle, list[int]]:
        """Gives the slots for each of this rank's experts too, unless nothing may wait."""
        group, experts, has_ids = self._group, len(by_expert), ids is not None
        if ids is None:
            if group.size > _MOST_SLOTS:
                refuse(f"a dispatch without topk_idx on more than {_MOST_SLOTS} ranks")
            # Each rank then counts as one expert.
            ranks = torch.arange(group.size, device=is_in_rank.device)
            ids, experts = ranks.where(is_in_rank, -1), group.size
        exchange = self._throughput.get(experts, sms)
        if worst:
            # Between nodes the bound sets the size of the messages.
            bound = worst if group.nodes == 1 else -(-worst // group.size)
            return _Handle(experts, exchange.layout(ids, max_tokens=bound, capacity=worst)), []
        layout = exchange.layout(ids)
        counts = layout.host_counts if has_ids else self._sums.reduce_scatter(by_expert).tolist()
        return _Handle(experts, layout), counts or []

    @cached_property
    def _sums(self) -> warpsmith.Collectives:
        return warpsmith.Collectives(self._group, torch.int32, scratch_bytes=2 << 20)


def _require(handle: object) -> _Handle:
    if not isinstance(handle, _Handle):
        raise ValueError("handle: must be one that a high-throughput dispatch returned")
    return handle
