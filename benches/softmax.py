"""Times the tutorial's softmax beside the same kernel in Triton, on the GPU and on the host."""

from __future__ import annotations

import os
import statistics
import tempfile
import time
from pathlib import Path

import torch
import triton
import triton.language as tl
import warpsmith
from common import Call, describe_machine, summarize, time_alternately
from torch import Tensor

ROWS = 4096
COLUMNS = 256, 781, 1024, 2048, 3000, 4096, 8192, 12672, 32768
OURS = warpsmith.Kernel(Path(__file__).parents[1] / "examples/tutorial/softmax.cu")


@triton.jit  # type: ignore[untyped-decorator]
def theirs(x: tl.tensor, out: tl.tensor, columns: int, BLOCK: tl.constexpr) -> None:
    first, places = tl.program_id(0) * columns, tl.arange(0, BLOCK)
    row = tl.load(x + first + places, mask=places < columns, other=-float("inf")).to(tl.float32)
    powers = tl.exp(row - tl.max(row))
    tl.store(out + first + places, powers * (1 / tl.sum(powers)), mask=places < columns)


def sides(x: Tensor, out: Tensor) -> dict[str, Call]:
    """Both have the tutorial's blocks."""
    rows, columns = x.shape
    block = 1 << (columns - 1).bit_length()
    threads = min(max(block // 16, 64), 1024)
    return {
        "Warpsmith": lambda _: OURS[rows](x, out, BLOCK=block, THREADS=threads),
        "Triton": lambda _: theirs[(rows,)](x, out, columns, BLOCK=block, num_warps=threads // 32),
    }


def host_seconds(call: Call, calls: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for index in range(calls):
        call(index)
    return (time.perf_counter() - start) / calls


def main() -> None:
    print(describe_machine())
    print("| dtype | columns | Warpsmith, us | Triton, us | ratio |\n|---|---|---|---|---|")
    ratios = []
    firsts: dict[str, list[float]] = {"Warpsmith": [], "Triton": []}
    for dtype in (torch.float32, torch.bfloat16):
        for columns in COLUMNS:
            x = torch.randn(ROWS, columns, dtype=dtype, device="cuda")
            out = torch.empty_like(x)
            calls = sides(x, out)
            for name, call in calls.items():
                out.fill_(torch.nan)
                firsts[name].append(host_seconds(call, 1))
                torch.testing.assert_close(out, x.float().softmax(-1).to(dtype))
            ours, peer = time_alternately(calls, 20).values()
            ratios.append(peer / ours)
            print(f"| {dtype} | {columns} | {ours:.1f} | {peer:.1f} | {peer / ours:.2f}x |")
    summarize("softmax", ratios)

    x = torch.randn(4, 1024, device="cuda")
    for name, call in sides(x, torch.empty_like(x)).items():
        # Short bursts, so that the queue never fills.
        host = statistics.median(host_seconds(call, 200) for _ in range(25))
        first, *later = firsts[name]
        print(
            f"{name}: first kernel {first:.3f} s, each later one {statistics.median(later):.3f} s,",
            f"warm call {host * 1e6:.1f} us",
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for variable in ("WARPSMITH_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ[variable] = f"{folder}/{variable}"
        main()
