"""What DeepGEMM's tests and benchmarks import. Times are in seconds."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from warpsmith.compat import _measure
from warpsmith.compat._measure import count_bytes
from warpsmith.compat._upstream import DEEP_GEMM

__all__ = ["bench", "bench_kineto", "calc_diff", "count_bytes", "get_arch_major"]


def calc_diff(x: Tensor, y: Tensor) -> float:
    return _measure.dissimilarity(x, y)


def get_arch_major() -> int:
    return int(torch.cuda.get_device_capability()[0])


def bench(
    fn: _measure.Call, num_warmups: int = 5, num_tests: int = 10, high_precision: bool = False
) -> float:
    return _measure.call_times(fn, num_warmups, num_tests)[0]


def bench_kineto(
    fn: _measure.Call,
    kernel_names: str | tuple[str, ...],
    num_tests: int = 30,
    suppress_kineto_output: bool = False,
    trace_path: str | None = None,
    flush_l2: bool = True,
    with_multiple_kernels: bool = False,
    barrier: Callable[[], object] | None = None,
) -> float | tuple[float, ...]:
    """The mean time of the kernels whose names hold each of `kernel_names`, or 0 if none ran."""
    events = _measure.kernel_events(fn, num_tests, flush_l2, barrier, trace_path)

    def mean(name: str) -> float:
        # Scripts ask for such names as "fp8_gemm", and ours are "gemm" and "gemm_warp".
        found = [it for it in events if name in it.name]
        found = found or [it for it in events if "gemm" in name and it.name.startswith("gemm")]
        return _measure.mean_seconds(found)

    return mean(kernel_names) if isinstance(kernel_names, str) else tuple(map(mean, kernel_names))


def __getattr__(name: str) -> Any:
    return DEEP_GEMM.missing(f"testing.{name}")
