"""Timing, for DeepEP's scripts. All times are in seconds."""

from collections.abc import Callable
from statistics import fmean

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile

Call = Callable[[], object]


def _flush_cache() -> None:
    torch.zeros(256 << 20, dtype=torch.uint8, device="cuda")


def bench(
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
    fn()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(num_tests):
            if flush_l2:
                _flush_cache()
            if barrier_comm_profiling:
                # The host gets ahead meanwhile, so that the ranks start together.
                torch.cuda._sleep(20_000_000)
                barrier() if barrier else dist.all_reduce(torch.ones(1, device="cuda"))
            fn()
        torch.cuda.synchronize()
    if trace_path is not None:
        profiler.export_chrome_trace(trace_path)

    def mean(name: str) -> float | list[float]:
        events = [event for event in profiler.events() if name in event.name]
        if len(found := {event.name for event in events}) > 1:
            raise ValueError(f"kernel_names: {name!r} is part of several: {sorted(found)}")
        events.sort(key=lambda event: event.time_range.start)
        times, period = (
            [event.time_range.elapsed_us() / 1e6 for event in events],
            num_kernels_per_period,
        )
        means = [fmean(times[turn::period] or [0.0]) for turn in range(period)]
        return means if period > 1 else means[0]

    return (
        mean(kernel_names) if isinstance(kernel_names, str) else [mean(it) for it in kernel_names]
    )
