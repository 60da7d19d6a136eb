"""Times the engram fetch beside a plain gather kernel, from GPU memory and from host memory."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from functools import partial
from typing import Literal

import torch
import warpsmith
from warpsmith import engram

ROWS, COLUMNS, CALLS = 2_097_152, 128, 10
GATHER = """
extern "C" __global__ void gather(const uint4* table, const int* indices, uint4* out) {
  const long long piece = blockIdx.x * 256ll + threadIdx.x;
  out[piece] = table[indices[piece / 16] * 16ll + piece % 16];
}
"""


def microseconds(calls: list[Callable[[torch.Tensor], object]], sets: torch.Tensor) -> list[float]:
    """The median of each call, whose graphs are replayed in turn."""
    graphs = [torch.cuda.CUDAGraph() for _ in calls]
    for graph, call in zip(graphs, calls, strict=True):
        with torch.cuda.graph(graph):
            for indices in sets:
                call(indices)
    times: list[list[float]] = [[] for _ in calls]
    for _ in range(7):
        for graph, own in zip(graphs, times, strict=True):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            graph.replay()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            own.append(start.elapsed_time(end) * 1e3 / len(sets))
    return [statistics.median(own) for own in times]


def compare(memory: Literal["host", "gpu"], values: torch.Tensor) -> None:
    (group,) = warpsmith.Group.of_threads(["cuda"])
    table = engram.Table(group, ROWS, COLUMNS, dtype=values.dtype, memory=memory)
    table.write(values)
    theirs = values.cpu().pin_memory() if memory == "host" else values
    kernel = torch.cuda._compile_kernel(GATHER, "gather")

    def gather(indices: torch.Tensor, out: torch.Tensor) -> None:
        kernel(grid=(indices.numel() // 16, 1, 1), block=(256, 1, 1), args=[theirs, indices, out])

    for tokens in (512, 32_768):
        sets = torch.randint(ROWS, (CALLS, tokens, 24), dtype=torch.int32, device="cuda")
        out = values.new_empty(tokens, 24 * COLUMNS)
        calls: list[Callable[[torch.Tensor], object]] = [
            partial(it, out=out) for it in (table.fetch, gather)
        ]
        for call in calls:
            out.fill_(torch.nan)
            call(sets[0])
            assert torch.equal(out, values[sets[0]].flatten(1))
        ours, plain = microseconds(calls, sets)
        print(f"{memory:>6} {24 * tokens:>8} {ours:>13.1f} {plain:>10.1f} {ours / plain:>6.2f}")


if __name__ == "__main__":
    print(f"on {torch.cuda.get_device_name()}\nmemory     rows  Warpsmith us   plain us  ratio")
    source = torch.randn(ROWS, COLUMNS, dtype=torch.bfloat16, device="cuda")
    compare("gpu", source)
    compare("host", source)
