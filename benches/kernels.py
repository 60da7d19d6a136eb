"""Times the example kernels beside the same in Triton 3.6, each in its best configuration.

First calls are timed with empty caches, after one other kernel has loaded each compiler.
"""

from __future__ import annotations

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import kernels_triton as twins
import torch
import warpsmith
from common import describe_machine, summarize, time_alternately

EXAMPLES = Path(__file__).parents[1] / "examples"
sys.path.insert(0, str(EXAMPLES / "kernels"))
import cases  # noqa: E402

Settings = Sequence[Mapping[str, int]]


class Contest(NamedTuple):
    """`twin` takes Triton's settings and then the case's arguments."""

    make: Callable[[], cases.Case]
    ours: Settings
    twin: Callable[..., object]
    theirs: Settings


def rows(names: str, *values: Sequence[int]) -> Settings:
    return [dict(zip(names.split(), row, strict=True)) for row in values]


def warps(*counts: int) -> tuple[Settings, Settings]:
    return [{"WARPS": it} for it in counts], [{"num_warps": it} for it in counts]


def twin_matmul(it: Mapping[str, int], a: Any, b: Any, *rest: Any) -> None:
    out, residual, slope = (
        (rest[0], None, rest[1]) if isinstance(rest[1], float) else (rest[1], rest[0], 0.0)
    )
    (m, k), n = a.shape, len(b)
    twins.matmul[(m // it["BM"] * n // it["BN"],)](a, b, residual, out, slope, m, n, k, **it)


def twin_grouped(it: Mapping[str, int], *given: Any) -> None:
    _, n, k = given[1].shape
    twins.grouped[(n // it["BN"], len(given[3]))](*given, n, k, **it)


def twin_attention(it: Mapping[str, int], *given: Any) -> None:
    heads, tokens, channels = given[0].shape
    twins.attention[(tokens // it["BM"], heads)](*given, tokens, channels, **it)


def by_rows(
    kernel: Any, sizes: Callable[..., Sequence[int]], blocks: int = 0
) -> Callable[..., None]:
    return lambda it, *given: kernel[(blocks or len(given[0]),)](*given, *sizes(*given), **it)


def contests() -> Iterator[tuple[str, Contest]]:
    products = (128, 256, 4, 8), (128, 256, 3, 8), (128, 128, 3, 4), (256, 128, 4, 8)
    ours, theirs = (
        rows("BM BN STAGES WARPS", *products),
        rows("BM BN num_stages num_warps", *products),
    )
    for make in (cases.matmul, cases.matmul_residual):
        yield (
            f"{make.__name__} 4096",
            Contest(partial(make, 4096, 4096, 4096), ours, twin_matmul, theirs),
        )
    shapes = (256, 4, 8), (256, 3, 8), (128, 3, 8), (128, 3, 4)
    ours, theirs = rows("BN STAGES WARPS", *shapes), rows("BN num_stages num_warps", *shapes)
    yield (
        "grouped 32000",
        Contest(partial(cases.grouped, 32000, 8, 2048, 2048), ours, twin_grouped, theirs),
    )
    steps = (128, 64, 3, 8), (128, 128, 3, 8), (64, 64, 3, 4), (64, 64, 2, 4)
    # The twin's two loops need BN to divide BM.
    ours = rows("BM BN STAGES WARPS", *steps, (64, 128, 2, 4))
    theirs = rows("BM BN num_stages num_warps", *steps, (128, 128, 2, 8))
    for channels in (64, 128):
        make = partial(cases.attention, 32, 4096, channels)
        yield f"attention {channels}", Contest(make, ours, twin_attention, theirs)

    ours, theirs = warps(8, 4, 16)
    for tokens in (8192, 32):
        twin = by_rows(twins.norm_quant, lambda x, *_: x.shape[1:])
        yield (
            f"norm_quant {tokens}",
            Contest(partial(cases.norm_quant, tokens, 4096), ours, twin, theirs),
        )
    twin = by_rows(twins.layer_norm_backward, lambda x, *_: x.shape, 528)
    yield (
        "layer_norm_backward",
        Contest(partial(cases.layer_norm_backward, 8192, 4096, 528), ours, twin, theirs),
    )
    twin = by_rows(twins.cumsum, lambda x, _: x.shape[1:])
    yield "cumsum", Contest(partial(cases.cumsum, 4096, 4096), ours, twin, theirs)
    ours, theirs = warps(4, 2, 8)
    twin = by_rows(twins.rope, lambda q, k, *_: (q.shape[1], *k.shape[1:]))
    yield "rope", Contest(partial(cases.rope, 8192, 32, 8, 128), ours, twin, theirs)

    blocks = (64, 4), (64, 8), (128, 8)
    yield (
        "transpose",
        Contest(
            partial(cases.transpose, 8192, 8192),
            rows("BLOCK WARPS", *blocks),
            lambda it, x, out: twins.transpose[(8192 // it["BLOCK"],) * 2](x, out, *x.shape, **it),
            rows("BLOCK num_warps", *blocks),
        ),
    )
    blocks = (4096, 8), (4096, 4), (16384, 16)
    yield (
        "histogram",
        Contest(
            partial(cases.histogram, 1 << 22, 256),
            rows("BLOCK WARPS", *blocks),
            lambda it, x, out: twins.histogram[(len(x) // it["BLOCK"],)](
                x, out, len(x), len(out), **it
            ),
            rows("BLOCK num_warps", *blocks),
        ),
    )


def first_call(case: cases.Case, call: Callable[[], object]) -> float:
    """Its seconds. The result is checked afterwards."""
    case.reset()
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    seconds = time.perf_counter() - start
    case.check()
    return seconds


def compete(name: str, contest: Contest) -> tuple[float, float]:
    """How many times as fast Warpsmith runs, and compiles."""
    case = contest.make()
    calls: dict[str, Callable[[], object]] = {
        f"Warpsmith {it}": partial(case.run, **it) for it in contest.ours
    }
    calls |= {f"Triton {it}": partial(contest.twin, it, *case.arguments) for it in contest.theirs}
    cold = {side: first_call(case, call) for side, call in calls.items()}
    times = time_alternately(
        {side: partial(lambda call, _: call(), it) for side, it in calls.items()}, 4, 7
    )
    best, compiles = [], []
    for side in ("Warpsmith", "Triton"):
        own = [it for it in calls if it.startswith(side)]
        best.append(min(own, key=times.__getitem__))
        compiles.append(statistics.geometric_mean(cold[it] for it in own))
    ours, theirs = (times[it] for it in best)
    print(
        f"{name}: {ours:.1f} us, Triton {theirs:.1f} us, {theirs / ours:.2f}x; "
        f"first calls {compiles[0]:.2f} s and {compiles[1]:.2f} s"
    )
    print(f"    {best[0]}, {best[1]}", flush=True)
    # A configuration that an earlier size has compiled says nothing.
    return theirs / ours, compiles[1] / compiles[0] if compiles[0] > 0.02 else 0


def time_epilogue() -> None:
    relu2 = warpsmith.Epilogue(EXAMPLES / "tutorial/relu2.cu")
    case = cases.matmul_residual(4096, 4096, 4096)
    a, b, residual, out = case.arguments
    first_call(case, lambda: warpsmith.gemm(a, b, out=out, epilogue=relu2(residual)))
    plain, own = time_alternately(
        {
            "plain": lambda _: warpsmith.gemm(a, b, out=out),
            "own": lambda _: warpsmith.gemm(a, b, out=out, epilogue=relu2(residual)),
        },
        4,
    ).values()
    print(f"gemm 4096: {plain:.1f} us, with relu2.cu {own:.1f} us, {own / plain:.3f} times as long")


def time_host() -> None:
    calls = [(cases.cumsum(4, 1024), 4), (cases.attention(1, 128), 1), (cases.rope(), 5)]
    # A default device has PyTorch call Python for every attribute of a tensor.
    torch.set_default_device(None)
    for case, grid in calls:
        case.run()
        bursts = []
        for _ in range(25):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(100):
                case.kernel[grid](*case.arguments)
            bursts.append((time.perf_counter() - start) * 1e4)
        print(f"warm call with {len(case.arguments)} arguments: {statistics.median(bursts):.1f} us")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only the kernels that start with these")
    names = tuple(parser.parse_args().names or [""])
    print(describe_machine())
    torch.set_default_device("cuda")
    torch.manual_seed(0)
    small = cases.cumsum(1, 64)
    small.run()
    twins.cumsum[(1,)](*small.arguments, 64)
    speeds, compiles = zip(
        *(compete(*it) for it in contests() if it[0].startswith(names)), strict=True
    )
    summarize("speed", speeds)
    summarize("first calls", [it for it in compiles if it])
    time_epilogue()
    time_host()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for variable in ("WARPSMITH_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ[variable] = f"{folder}/{variable}"
        main()
