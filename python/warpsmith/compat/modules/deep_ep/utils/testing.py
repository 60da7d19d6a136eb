"""Timing, for DeepEP's scripts. All times are in seconds."""

from typing import Any

import torch
import torch.distributed as dist
from warpsmith.compat._measure import Call, kernel_events, mean_seconds
from warpsmith.compat._measure import call_times as bench
from warpsmith.compat._upstream import DEEP_EP

__all__ = ["bench", "bench_kineto"]


def bench_kineto(
    fn: Call,
    kernel_names: str | tuple[str, ...],
    num_tests: int = 30,
    suppress_kineto_output: bool = False,
    trace_path: str | None = None,
    flush_l2: bool = True,
    barrier_comm_profiling: bool = False,
    num_kernels_per_period: int = 1,
    barrier: Call | None = None,
) -> float | list[float] | list[float | list[float]]:
    """The mean time of the kernel whose name holds each of `kernel_names`, or 0 if none ran.

    With several kernels in a period, each name gets a list with the mean of each.
    """
    meet = barrier or (lambda: dist.all_reduce(torch.ones(1, device="cuda")))
    every = kernel_events(
        fn, num_tests, flush_l2, meet if barrier_comm_profiling else None, trace_path
    )

    def mean(name: str) -> float | list[float]:
        events, period = [event for event in every if name in event.name], num_kernels_per_period
        if len(found := {event.name for event in events}) > 1:
            raise ValueError(f"kernel_names: {name!r} is part of several: {sorted(found)}")
        means = [mean_seconds(events[turn::period]) for turn in range(period)]
        return means if period > 1 else means[0]

    return (
        mean(kernel_names) if isinstance(kernel_names, str) else [mean(it) for it in kernel_names]
    )


def __getattr__(name: str) -> Any:
    return DEEP_EP.missing(f"utils.testing.{name}")
