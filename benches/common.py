"""Data, checks and timing that the comparisons share."""

from __future__ import annotations

import argparse
import math
import random
import statistics
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

Pair = tuple[Tensor, Tensor]
Call = Callable[[int], object]
"""One call of a side; its argument counts the calls, so that weights can rotate."""

# Several times what the L2 cache holds.
ROTATED_BYTES = 256 << 20


def describe_machine() -> str:
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"


def seeded(parser: argparse.ArgumentParser) -> tuple[argparse.Namespace, random.Random]:
    """The arguments, with a `--seed` that is printed, and what draws the sizes from it."""
    parser.add_argument(
        "--seed", type=int, help="draws the sizes and the data; by default a new one"
    )
    arguments = parser.parse_args()
    seed = random.randrange(10**6) if arguments.seed is None else arguments.seed
    print(f"{describe_machine()}, seed {seed}", flush=True)
    torch.manual_seed(seed)
    return arguments, random.Random(seed)


def draw_tokens(rng: random.Random, count: int, most: int = 8192) -> list[int]:
    """Log-uniform from 1 to `most`, and rising: one from each of `count` equal parts."""
    return [round(most ** ((part + rng.random()) / count)) for part in range(count)]


def _spread(scales: Tensor, shape: Sequence[int], block_rows: int) -> Tensor:
    wide = scales.repeat_interleave(block_rows, -2).repeat_interleave(128, -1)
    return wide[..., : shape[-2], : shape[-1]]


def random_fp8(shape: Sequence[int], block_rows: int, deviation: float = 1.0) -> Pair:
    """Normal data, quantised in blocks of `block_rows` by 128. K is a multiple of 128."""
    x = torch.randn(*shape, device="cuda") * deviation
    *lead, rows, columns = shape
    padded = torch.nn.functional.pad(x, (0, 0, 0, -rows % block_rows))
    scales = padded.view(*lead, -1, block_rows, columns // 128, 128).abs().amax((-3, -1)) / 448
    return (x / _spread(scales, shape, block_rows)).to(torch.float8_e4m3fn), scales


def dequantize(pair: Pair, block_rows: int) -> Tensor:
    return pair[0].float() * _spread(pair[1], pair[0].shape, block_rows)


def column_major(pair: Pair) -> Pair:
    """With columns of scales that start at multiples of 16 bytes, as every side prefers."""
    rows = pair[1].shape[-2]
    columns = torch.nn.functional.pad(pair[1].mT, (0, -rows % 4)).contiguous()
    return pair[0], columns[..., :rows].mT


def require_close(name: str, got: Tensor, expected: Tensor, limit: float) -> None:
    """DeepGEMM's calc_diff, but of the worst row."""
    got, expected = got.float(), expected.float()
    rows = (got - expected).square().sum(-1) / (got.square() + expected.square()).sum(-1)
    if not rows.max() < limit:
        raise SystemExit(f"{name} is wrong: a row differs by {rows.max().item():.2g}")


def time_alternately(sides: Mapping[str, Call], calls: int, rounds: int = 15) -> dict[str, float]:
    """Each side's median microseconds for a call, from graphs of `calls` replayed in turn."""
    graphs = {}
    for name, call in sides.items():
        call(0)
        graphs[name] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graphs[name]):
            for index in range(calls):
                call(index)

    times: dict[str, list[float]] = {name: [] for name in sides}
    names = list(sides)
    other_data = torch.ones(ROTATED_BYTES // 4, device="cuda")
    for turn in range(rounds):
        # The order rotates, as a card slows down while it heats up.
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            # A side that streams its weights would never displace another's from the L2 cache.
            other_data.sum()
            # The first replay keeps the GPU busy while the second is being submitted.
            graphs[name].replay()
            start.record()
            graphs[name].replay()
            end.record()
            end.synchronize()
            times[name].append(start.elapsed_time(end) * 1000 / calls)
    return {name: statistics.median(values) for name, values in times.items()}


def read_ceiling() -> float:
    """Bytes per microsecond that a kernel which only reads can take from device memory."""
    import triton
    import triton.language as tl

    def largest(data: tl.tensor, out: tl.tensor, BLOCK: tl.constexpr) -> None:
        block = tl.program_id(0)
        tl.store(out + block, tl.max(tl.load(data + block * BLOCK + tl.arange(0, BLOCK))))

    data, block = torch.rand(1 << 29, device="cuda"), 8192
    out = torch.empty(len(data) // block, device="cuda")
    kernel = triton.jit(largest)
    times = time_alternately({"read": lambda _: kernel[(len(out),)](data, out, block)}, 2)
    return int(data.nbytes) / times["read"]


def summarize(title: str, ratios: Sequence[float]) -> None:
    mean = math.exp(statistics.fmean(map(math.log, ratios)))
    print(f"{title}: geometric mean {mean:.3f}x, lowest {min(ratios):.3f}x\n", flush=True)
