"""Timing and comparing, for the peers' own scripts. Times are in seconds."""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

Call = Callable[[], object]


def dissimilarity(x: Tensor, y: Tensor) -> float:
    """The squared distance over the sum of the squared lengths."""
    x, y = x.double(), y.double()
    lengths = (x.square() + y.square()).sum().item()
    return float((x - y).square().sum().item() / lengths) if lengths else 0.0


def count_bytes(*tensors: Any) -> int:
    """Of tensors, which may be None or lie in lists and tuples."""
    return sum(it.nbytes if isinstance(it, Tensor) else count_bytes(*it or ()) for it in tensors)


def _flush_cache() -> None:
    torch.zeros(256 << 20, dtype=torch.uint8, device="cuda")


def call_times(
    fn: Call,
    num_warmups: int = 50,
    num_tests: int = 50,
    post_fn: Call | None = None,
    flush_l2: bool = True,
) -> tuple[float, float, float]:
    """The mean, least and greatest time of a call, leaving out the first."""
    for _ in range(num_warmups):
        fn()
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(num_tests)]
    for start, end in events:
        if flush_l2:
            _flush_cache()
        start.record()
        fn()
        end.record()
        if post_fn is not None:
            post_fn()
    torch.cuda.synchronize()
    times = [start.elapsed_time(end) / 1e3 for start, end in events[1:] or events]
    return fmean(times), min(times), max(times)


def kernel_events(
    fn: Call, calls: int, flush_l2: bool, barrier: Call | None, trace_path: str | None
) -> list[Any]:
    """The profiler's events of so many calls, in the order of their starts."""
    fn()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(calls):
            if flush_l2:
                _flush_cache()
            if barrier is not None:
                # The host gets ahead meanwhile, so that the ranks start together.
                torch.cuda._sleep(20_000_000)
                barrier()
            fn()
        torch.cuda.synchronize()
    if trace_path is not None:
        profiler.export_chrome_trace(trace_path)
    return sorted(profiler.events(), key=lambda event: event.time_range.start)


def mean_seconds(events: Sequence[Any]) -> float:
    return fmean([event.time_range.elapsed_us() / 1e6 for event in events] or [0.0])
