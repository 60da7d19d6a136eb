"""Loading kernels ahead of traffic, and counting where they came from."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from . import _native
from ._checkpoint import reading
from ._torch import require_counts

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Stats:
    """How a process came by its kernels. Calls of one that is loaded already are not counted.

    Attributes:
        cached: Read from a bundle or the disk cache.
        fetched: Sent by the remote.
        misses: Found nowhere: compiled here or by another process, or refused.
        damaged: Entries that were passed over.
        evicted: Entries removed to keep the cache within its size.
    """

    compiled: int
    cached: int
    fetched: int
    misses: int
    damaged: int
    evicted: int
    compile_seconds: float


def stats() -> Stats:
    """How this process has come by its kernels so far."""
    return Stats(*_native.stats())


def preload(
    config: str | os.PathLike[str],
    *,
    max_tokens: int = 8192,
    ep: int = 1,
    tp: int = 1,
    batch_invariant: bool = False,
    device: torch.device | str | int = "cuda",
    family: str | None = None,
    redundant_experts: Sequence[int] = (),
    fp8_activations: bool | None = None,
    fp4_activations: bool = False,
) -> int:
    """Loads every kernel that a model's MoE layers can need, and returns their number.

    These are the kernels that `warpsmith prewarm` builds for the same arguments. Nothing is
    launched, and no later call of up to `max_tokens` compiles or reads a kernel.

    Args:
        config: A Hugging Face config.json, or the folder that holds it.
        ep: Ranks that share out the experts.
        tp: Ranks that share out each expert's channels.

    The last four arguments are those of `moe.Layer.load`.
    """
    import torch

    require_counts(1, max_tokens=max_tokens, ep=ep, tp=tp)
    like = torch.empty(0, device=device)
    how = reading(family, redundant_experts, fp8_activations, fp4_activations)
    return _native.preload(os.fspath(config), how, (ep, tp), max_tokens, batch_invariant, like)


@contextmanager
def preloading(device: torch.device) -> Iterator[None]:
    """Within it, this thread's ops on one GPU launch nothing, and take "meta" tensors too.

    Each loads every kernel that it could need on `device`, with as many tokens or fewer.
    """
    import torch

    _native.preload_on(torch.empty(0, device=device))
    try:
        yield
    finally:
        _native.preload_on(None)
