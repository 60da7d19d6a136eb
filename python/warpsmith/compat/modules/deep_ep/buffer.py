"""`deep_ep.Buffer`, and its low-latency methods."""

from __future__ import annotations

import math
from bisect import bisect_right
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from warpsmith import Kernel, ep
from warpsmith._torch import Operand
from warpsmith.compat._overlap import await_signals
from warpsmith.compat._ranks import join, round_up, settle
from warpsmith.compat._upstream import DEEP_EP, StandIn, or_real, refuse, refuse_given

from .streams import new_stream, tensors_in
from .throughput import Exchanges, ThroughputMethods
from .utils.event import EventHandle, EventOverlap

Hook = Callable[[], None]
_DEADLINE = 100.0
# However large a buffer is said to be, room for more tokens is made only when they are asked for.
_MOST_TOKENS_AHEAD = 4096
_SLOT_WEIGHTS = Kernel(Path(__file__).with_name("slot_weights.cu"))
_THREADS = 128


class _Handle(tuple[Tensor, Tensor, int, int, int]):
    """DeepEP's tuple, which also knows where the rows went."""

    exchange: ep.Exchange
    native: ep.Handle


class Buffer(ThroughputMethods, StandIn):
    """Memory is taken at the first dispatch of each shape, which waits for all ranks.

    So make one call before capturing a graph. One piece of memory serves every token limit whose
    size hint is within `num_rdma_bytes`. The network options are not used.
    """

    num_sms = 20

    def __init__(
        self,
        group: Any,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        **for_the_real_buffer: object,
    ) -> None:
        if group is None and comm is None:
            raise ValueError("group or comm: one must be given")
        self.group = comm if group is None else group
        self._group = join(self.group, _DEADLINE)
        self.rank, self.group_size = self._group.rank, self._group.size
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode, self.enable_shrink = low_latency_mode, enable_shrink
        self.explicitly_destroy = explicitly_destroy
        self._exchanges: dict[tuple[int, ...], dict[int, ep.Exchange]] | None = {}
        device = self._group.device
        self._mask = (
            torch.zeros(self.group_size, dtype=torch.int32, device=device)
            if enable_shrink
            else None
        )
        self._stream, self._throughput = new_stream(device), Exchanges(self._group)
        self._in_flight = EventOverlap()

    def destroy(self) -> None:
        if not self.explicitly_destroy:
            raise RuntimeError("destroy needs explicitly_destroy=True")
        self._exchanges = None
        self._throughput.destroy()
        self._destroy_real()
        settle(self._group)

    @staticmethod
    def is_sm90_compiled() -> bool:
        return True

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        if new_num_sms % 2:
            raise ValueError(f"new_num_sms: must be even, not {new_num_sms}")
        Buffer.num_sms = new_num_sms
        DEEP_EP.tell("Buffer.set_num_sms", new_num_sms)

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    def get_comm_stream(self) -> torch.cuda.Stream | None:
        return self._stream

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """What the buffer will take at most, whatever the top-k, on nodes of eight."""
        most = ep.Exchange.bytes_for(
            num_ranks,
            nodes=num_ranks // math.gcd(num_ranks, 8) if num_ranks > 8 else 1,
            experts=num_experts,
            top_k=32,
            hidden=hidden,
            max_tokens=num_max_dispatch_tokens_per_rank,
        )
        return round_up(most, 128)

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """No call of ours leaves anything to clean."""
        if "_real" in vars(self):
            self._real.clean_low_latency_buffer(
                num_max_dispatch_tokens_per_rank, hidden, num_experts
            )

    @or_real
    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        **later: object,
    ) -> tuple[Operand, Tensor, _Handle, EventOverlap, Hook | None]:
        refuse_given(**later)
        if use_ue8m0 and not round_scale:
            raise ValueError("use_ue8m0: needs round_scale")
        if x.dim() != 2 or topk_idx.dim() != 2:
            raise ValueError("x and topk_idx: must each have a row for each token")
        tokens, hidden = num_max_dispatch_tokens_per_rank, x.shape[1]
        exchange = self._exchange(num_experts, topk_idx.shape[1], hidden, tokens)
        fp8: ep.Cast = "fp8_ue8m0" if use_ue8m0 else "fp8_rounded" if round_scale else "fp8"
        cast, shape = fp8 if use_fp8 else None, self._rows_shape(tokens, hidden, num_experts)

        def call(split: Any) -> Any:
            self._bound(exchange, tokens)
            return exchange.dispatch(
                x,
                topk_idx,
                cast=cast,
                out=exchange._new_rows(x, cast, shape),
                received=cumulative_local_expert_recv_stats,
                waited=dispatch_wait_recv_cost_stats,
                masked=self._mask,
                split=split,
            )

        got, event, hook = self._run(call, async_finish, return_recv_hook, (x, topk_idx))
        handle = _Handle((got.sources, got.handle.runs, tokens, hidden, num_experts))
        handle.exchange, handle.native = exchange, got.handle
        return got.rows, got.counts, handle, event, hook

    @or_real
    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: _Handle,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
        *,
        overlap: bool = False,
        comp_signal: Tensor | None = None,
        packed_recv_count: Tensor | None = None,
        block_m: int = 64,
        threshold: int = 0,
        num_sms: int = 0,
        **later: object,
    ) -> tuple[Tensor, EventOverlap, Hook | None]:
        """`use_logfmt` permits a lossy form for the rows on their way, and ours stay exact."""
        refuse_given(**later)
        if "_real" in vars(self) and not isinstance(handle, _Handle):
            refuse("another package's handle")
        exchange = self._exchange_of(handle)
        places = handle.native.places
        for name, given in [("topk_idx", topk_idx), ("topk_weights", topk_weights)]:
            if given.shape != places.shape:
                raise ValueError(f"{name}: must be as dispatched, not of shape {list(given.shape)}")
        if overlap:
            await_signals(comp_signal)
        rows, waited = self._area(handle) if zero_copy else x, combine_wait_recv_cost_stats

        def call(split: Any) -> Any:
            weights = places.new_empty(places.shape, dtype=torch.float32)
            blocks = -(-places.numel() // _THREADS)
            _SLOT_WEIGHTS[blocks](places, topk_idx, topk_weights, weights, *places.shape)
            self._bound(exchange, handle[2])
            return exchange.combine(
                rows,
                weights,
                handle.native,
                out=out,
                waited=waited,
                masked=self._mask,
                split=split,
            )

        return self._run(call, async_finish, return_recv_hook, (x, topk_idx, topk_weights, handle))

    def get_next_low_latency_combine_buffer(self, handle: _Handle) -> Tensor:
        self._in_flight.finish()
        return self._area(handle)

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        if not 0 <= rank_to_mask < self.group_size:
            raise ValueError(f"rank_to_mask: must be under {self.group_size}, not {rank_to_mask}")
        self._masks()[rank_to_mask].fill_(int(mask))

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        mask_status.copy_(self._masks())

    def low_latency_clean_mask_buffer(self) -> None:
        self._masks().zero_()

    def _masks(self) -> Tensor:
        if self._mask is None:
            raise RuntimeError("masks need enable_shrink=True")
        return self._mask

    def _exchange(self, experts: int, top_k: int, hidden: int, tokens: int) -> ep.Exchange:
        if self._exchanges is None:
            raise RuntimeError("the buffer has been destroyed")
        by_limit = self._exchanges.setdefault((experts, top_k, hidden), {})
        most = max(by_limit, default=0)
        if tokens > most:
            # Graphs and handles may still use the smaller ones, so sizes at least double.
            most = max(tokens, 2 * most, self._tokens_paid_for(hidden, experts))
            by_limit[most] = ep.Exchange(
                self._group, experts=experts, top_k=top_k, hidden=hidden, max_tokens=most
            )
        return by_limit[most]

    def _bound(self, exchange: ep.Exchange, tokens: int) -> None:
        """An exchange may be made for more tokens than a call should send between nodes."""
        if self._group.nodes > 1:
            exchange.set_bound(tokens)

    def _tokens_paid_for(self, hidden: int, experts: int) -> int:
        def hint(tokens: int) -> int:
            return self.get_low_latency_rdma_size_hint(tokens, hidden, self.group_size, experts)

        return bisect_right(range(1, _MOST_TOKENS_AHEAD + 1), self.num_rdma_bytes, key=hint)

    def _exchange_of(self, handle: _Handle) -> ep.Exchange:
        ours = [it for by_limit in (self._exchanges or {}).values() for it in by_limit.values()]
        if not isinstance(handle, _Handle) or handle.exchange not in ours:
            raise ValueError("handle: must be one that this buffer's dispatch returned")
        return handle.exchange

    def _rows_shape(self, tokens: int, hidden: int, experts: int) -> tuple[int, int, int]:
        return experts // self.group_size, self.group_size * tokens, hidden

    def _area(self, handle: _Handle) -> Tensor:
        area, shape = self._exchange_of(handle).area(), self._rows_shape(*handle[2:])
        return area.view(-1)[: math.prod(shape)].view(shape)

    def _run(
        self,
        call: Callable[[bool], Any],
        async_finish: bool,
        with_hook: bool,
        used: tuple[object, ...],
    ) -> tuple[Any, EventOverlap, Hook | None]:
        if async_finish and with_hook:
            raise ValueError("async_finish: cannot be given with return_recv_hook")
        if async_finish and self._stream is not None:
            # The results belong to the caller's stream, where they will be used and freed.
            caller = torch.cuda.current_stream(self._group.device)
            self._stream.wait_stream(caller)
            with torch.cuda.stream(self._stream):
                result = call(False)
            for tensor in tensors_in(result):
                tensor.record_stream(caller)
            self._in_flight = EventOverlap(
                self._stream.record_event(), (self._in_flight.extra_tensors, used)
            )
            return result, self._in_flight, None
        self._in_flight.finish()
        if not with_hook:
            return call(False), EventOverlap(is_done=async_finish), None
        pending = call(True)

        def hook() -> None:
            pending()

        return pending.result, EventOverlap(), hook
