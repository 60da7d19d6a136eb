"""Times Warpsmith's GEMMs beside DeepGEMM (block-scaled FP8) and cuBLAS or CUTLASS (bf16).

The dense ones are drawn from a seed: any number of rows, by the projections of published models.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import random
from collections.abc import Callable
from typing import NamedTuple

import torch
import warpsmith
from common import (
    ROTATED_BYTES,
    Call,
    column_major,
    dequantize,
    draw_tokens,
    random_fp8,
    read_ceiling,
    require_close,
    seeded,
    summarize,
    time_alternately,
)
from torch import Tensor


class Shape(NamedTuple):
    layout: str
    groups: int
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        rows = str(self.m) if self.layout == "dense" else f"{self.groups} x {self.m}"
        return f"{self.layout:<10} {rows:>9} {self.n:>6} {self.k:>6}"

    def copies(self, element_bytes: int) -> int:
        return -(-ROTATED_BYTES // (self.groups * self.n * self.k * element_bytes))

    def weights(self) -> tuple[int, ...]:
        return (self.n, self.k) if self.layout == "dense" else (self.groups, self.n, self.k)

    def rows(self) -> tuple[int, ...]:
        # A masked buffer has room beyond its counts, as in a server. DeepGEMM relies on that.
        return (self.groups, 256) if self.layout == "masked" else (self.groups * self.m,)

    def live(self, rows: Tensor) -> Tensor:
        """The rows in use, as [groups, m, columns]."""
        return rows.view(self.groups, -1, rows.shape[-1])[:, : self.m]

    def product(self, a: Tensor, b: Tensor) -> Tensor:
        return self.live(a) @ b.view(self.groups, self.n, self.k).mT

    def counts(self) -> Tensor | None:
        counts = torch.full((self.groups,), self.m, dtype=torch.int32, device="cuda")
        return counts if self.layout == "masked" else None

    def row_ids(self) -> Tensor | None:
        ids = torch.arange(self.groups, dtype=torch.int32, device="cuda").repeat_interleave(self.m)
        return ids if self.layout == "contiguous" else None


# N and K of attention's projections, and of dense and shared MLPs.
PROJECTIONS = {
    "DeepSeek-V3": [(2112, 7168), (24576, 1536), (7168, 16384), (4096, 7168), (7168, 2048)],
    "GLM-4.5": [(14336, 5120), (5120, 12288), (3072, 5120), (5120, 1536)],
    "gpt-oss": [(5120, 2880), (2880, 4096)],
    "Llama-3.1-8B": [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)],
    "Qwen3-4B": [(6144, 2560), (2560, 4096), (2560, 9728)],
    "Qwen3-30B": [(5120, 2048), (2048, 4096)],
    "Qwen3-235B": [(9216, 4096), (4096, 8192)],
    "Qwen3.5-35B": [(12288, 2048), (1024, 2048), (2048, 512)],
}
DEEPSEEK = [
    Shape("dense", 1, m, n, k) for n, k in PROJECTIONS["DeepSeek-V3"] for m in (64, 128, 4096)
]
GROUPED = [
    Shape(layout, groups, m, n, k)
    for layout, groups, m in [("masked", 32, 16), ("masked", 32, 128), ("contiguous", 8, 4096)]
    for n, k in [(4096, 7168), (7168, 2048)]
]


Sides = tuple[dict[str, Call], Tensor, Tensor, int]
"""Each side's call, where it writes, what it should, and the copies of the weights."""


def draw_dense(rng: random.Random, count: int, k_unit: int) -> list[Shape]:
    sides = [it for model in PROJECTIONS.values() for it in model if it[1] % k_unit == 0]
    return [Shape("dense", 1, m, *rng.choice(sides)) for m in draw_tokens(rng, count)]


def compile_sides(case: tuple[Callable[[Shape], Sides], Shape]) -> None:
    make, shape = case
    for call in make(shape)[0].values():
        call(0)
    torch.cuda.empty_cache()


def check_and_time(
    shape: Shape, sides: dict[str, Call], out: Tensor, expected: Tensor, calls: int
) -> list[float]:
    for name, call in sides.items():
        out.fill_(torch.nan)
        result = call(0)
        got = shape.live(result if isinstance(result, Tensor) else out)
        require_close(name, got, expected, 1e-4)
    return list(time_alternately(sides, max(calls, 2)).values())


def fp8_sides(shape: Shape) -> Sides:
    import deep_gemm

    a = column_major(random_fp8((*shape.rows(), shape.k), 1))
    first = random_fp8(shape.weights(), 128)
    b = [(first[0].clone(), first[1].clone()) for _ in range(shape.copies(1))]
    out = torch.empty(*shape.rows(), shape.n, dtype=torch.bfloat16, device="cuda")
    counts, row_ids = shape.counts(), shape.row_ids()

    def peer(index: int, overlap: bool) -> None:
        deep_gemm.set_pdl(overlap)
        operands = a, b[index % len(b)], out
        if shape.layout == "dense":
            deep_gemm.fp8_gemm_nt(*operands, compiled_dims="nk")
        elif shape.layout == "masked":
            deep_gemm.m_grouped_fp8_fp4_gemm_nt_masked(*operands, counts, shape.m)
        else:
            deep_gemm.m_grouped_fp8_fp4_gemm_nt_contiguous(*operands, row_ids)

    sides: dict[str, Call] = {
        "Warpsmith": lambda i: warpsmith.gemm(
            a, b[i % len(b)], out=out, counts=counts, row_ids=row_ids, expected_rows=shape.m
        ),
        "DeepGEMM": lambda i: peer(i, False),
        "DeepGEMM with PDL": lambda i: peer(i, True),
    }
    return sides, out, shape.product(dequantize(a, 1), dequantize(first, 128)), len(b)


def bf16_sides(shape: Shape) -> Sides:
    a = torch.randn(*shape.rows(), shape.k, dtype=torch.bfloat16, device="cuda")
    first = torch.randn(shape.weights(), dtype=torch.bfloat16, device="cuda")
    b = [first.clone() for _ in range(shape.copies(2))]
    out = torch.empty(*shape.rows(), shape.n, dtype=torch.bfloat16, device="cuda")
    counts, row_ids = shape.counts(), shape.row_ids()
    ends = torch.arange(1, shape.groups + 1, dtype=torch.int32, device="cuda") * shape.m
    compact = shape.live(a).reshape(-1, shape.k)

    def peer(index: int) -> Tensor:
        if shape.layout == "dense":
            return torch.matmul(a, b[index % len(b)].mT, out=out)
        return torch._grouped_mm(compact, b[index % len(b)].mT, offs=ends)

    sides: dict[str, Call] = {
        "Warpsmith": lambda i: warpsmith.gemm(
            a, b[i % len(b)], out=out, counts=counts, row_ids=row_ids, expected_rows=shape.m
        ),
        "torch": peer,
    }
    return sides, out, shape.product(a.float(), first.float()), len(b)


def compare(
    title: str, peers: list[str], shapes: list[Shape], make: Callable[[Shape], Sides]
) -> None:
    """Each ratio is against the faster of the peer's settings."""
    names = "".join(f"{name:>12}" for name in ["Warpsmith", *peers])
    print(f"{title}, us\n{'layout':<10} {'M':>9} {'N':>6} {'K':>6}{names}   ratio")
    ratios = []
    for shape in shapes:
        times = check_and_time(shape, *make(shape))
        ratios.append(min(times[1:]) / times[0])
        print(f"{shape}{''.join(f'{us:12.1f}' for us in times)}  {ratios[-1]:5.2f}x", flush=True)
    summarize(title, ratios)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["fp8", "bf16"])
    parser.add_argument("--set", choices=["drawn", "deepseek", "grouped"], action="append")
    arguments, rng = seeded(parser)
    deep_gemm = ["DeepGEMM", "with PDL"]
    tables = [
        ("fp8", "drawn", deep_gemm, draw_dense(rng, 40, 128), fp8_sides),
        ("fp8", "deepseek", deep_gemm, DEEPSEEK, fp8_sides),
        ("fp8", "grouped", deep_gemm, GROUPED, fp8_sides),
        ("bf16", "drawn", ["cuBLAS"], draw_dense(rng, 100, 8), bf16_sides),
        ("bf16", "deepseek", ["cuBLAS"], DEEPSEEK, bf16_sides),
        ("bf16", "grouped", ["grouped_mm"], GROUPED, bf16_sides),
    ]
    tables = [
        it
        for it in tables
        if arguments.only in (None, it[0]) and it[1] in (arguments.set or it[1:2])
    ]
    # Both sides keep their kernels on disk, and DeepGEMM takes seconds for each.
    # The grouped cases are too large for so many processes to hold at once.
    cases = [
        (make, shape)
        for _, name, _, shapes, make in tables
        for shape in shapes
        if name != "grouped"
    ]
    with multiprocessing.get_context("spawn").Pool(min(os.cpu_count() or 1, 12)) as pool:
        pool.map(compile_sides, cases, chunksize=1)
    print(f"a kernel that only reads reaches {read_ceiling() / 1e6:.2f} TB/s")
    for dtype, name, peers, shapes, make in tables:
        compare(f"{dtype}, {name}", peers, shapes, make)


if __name__ == "__main__":
    main()
