"""`deep_ep.ElasticBuffer`, with its barrier and its engram methods."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import warpsmith
from torch import Tensor
from warpsmith import engram
from warpsmith.compat._ranks import join, round_up, settle
from warpsmith.compat._upstream import StandIn

from .elastic_throughput import ElasticThroughputMethods
from .streams import new_stream
from .throughput import Exchanges

_PAGE = 2 << 20


class ElasticBuffer(ElasticThroughputMethods, StandIn):
    """The first dispatch takes its memory, and `engram_write` makes the table.

    The sizes and the options for the network are not used.
    """

    def __init__(
        self,
        group: Any,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: int = 300,
        num_gpu_timeout_secs: int = 100,
        explicitly_destroy: bool = False,
        **for_the_real_buffer: object,
    ) -> None:
        self.group, self._group = group, join(group, num_gpu_timeout_secs)
        self.rank_idx, self.num_ranks = self._group.rank, self._group.size
        self.num_scaleout_ranks = self.num_rdma_ranks = self._group.nodes
        self.num_scaleup_ranks = self.num_nvlink_ranks = self.num_ranks // self._group.nodes
        self.scaleout_rank_idx, self.scaleup_rank_idx = divmod(
            self.rank_idx, self.num_scaleup_ranks
        )
        self.num_bytes, self.num_allocated_qps = num_bytes, num_allocated_qps
        self.num_max_tokens_per_rank, self.deterministic = num_max_tokens_per_rank, deterministic
        self.allow_hybrid_mode = allow_hybrid_mode
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self._stream, self._throughput = new_stream(self._group.device), Exchanges(self._group)
        self.explicitly_destroy, self._cpu_bytes = explicitly_destroy, num_cpu_bytes
        self._collectives: warpsmith.Collectives | None = warpsmith.Collectives(
            self._group, (), scratch_bytes=_PAGE
        )
        self._table: engram.Table | None = None
        self._form: tuple[torch.Size, torch.dtype] | None = None
        self._scales: Tensor | None = None

    def destroy(self) -> None:
        if not self.explicitly_destroy:
            raise RuntimeError("destroy needs explicitly_destroy=True")
        if self._collectives is not None:
            self.barrier(with_cpu_sync=True)
        self._collectives = self._table = self._scales = self._form = None
        self._throughput.destroy()
        self._destroy_real()

    def get_logical_domain_size(self) -> tuple[int, int]:
        return self.num_scaleout_ranks, self.num_scaleup_ranks

    def get_physical_domain_size(self) -> tuple[int, int]:
        return self.num_rdma_ranks, self.num_nvlink_ranks

    def barrier(
        self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        if self._collectives is None:
            raise RuntimeError("the buffer has been destroyed")
        if with_cpu_sync:
            settle(self._group)
        self._collectives.barrier()
        if with_cpu_sync:
            settle(self._group)

    @staticmethod
    def get_engram_storage_size_hint(
        num_entries: int,
        hidden: int,
        num_max_tokens_per_rank: int,
        dtype: torch.dtype = torch.bfloat16,
    ) -> tuple[int, int]:
        row = round_up(hidden * dtype.itemsize, 32)
        return round_up(row * num_max_tokens_per_rank, _PAGE), round_up(row * num_entries, _PAGE)

    def engram_write(self, storage: Tensor, sf: Tensor | None = None) -> None:
        if storage.dim() != 2 or storage.nbytes > self._cpu_bytes:
            raise ValueError(f"storage: must be a matrix of at most {self._cpu_bytes} bytes")
        if self._table is None or self._form != (storage.shape, storage.dtype):
            self._table = engram.Table(self._group, *storage.shape, dtype=storage.dtype)
        self._table.write(storage)
        self._form, self._scales = (storage.shape, storage.dtype), sf

    def engram_fetch(
        self, indices: Tensor, num_qps: int = 0, use_tma_aligned_col_major_sf: bool = False
    ) -> Callable[[], tuple[Tensor, Tensor | None]]:
        if self._table is None:
            raise RuntimeError("engram_fetch needs an engram_write first")
        pending = self._table.issue(
            indices,
            scales=self._scales,
            column_major=use_tma_aligned_col_major_sf,
            sms=num_qps or None,
        )

        def hook() -> tuple[Tensor, Tensor | None]:
            result = pending()
            return result if isinstance(result, tuple) else (result, None)

        return hook
