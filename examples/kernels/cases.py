"""A call of each example kernel on random data, with PyTorch's result.

Without a GPU they are emulated.

The sizes here are small and uneven. benches/kernels.py times the same calls at large ones.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
import warpsmith
from torch import Tensor
from torch.nn import functional

HERE = Path(__file__).parent


class Case(NamedTuple):
    """`reset` poisons the outputs, and `check` compares them once the kernel has run."""

    kernel: warpsmith.Kernel
    grid: Callable[[Mapping[str, int]], int | Sequence[int]]
    arguments: Sequence[Any]
    reset: Callable[[], object]
    check: Callable[[], None]

    def run(self, **parameters: int) -> None:
        self.kernel[self.grid](*self.arguments, **parameters)


@cache
def kernel(name: str) -> warpsmith.Kernel:
    return warpsmith.Kernel(HERE / f"{name}.cu")


def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def halves(*shape: int) -> Tensor:
    return torch.randn(*shape).bfloat16()


def poison(*outputs: Tensor) -> Callable[[], object]:
    return lambda: [it.view(torch.uint8).fill_(0xFF) for it in outputs]


def close(got: Tensor, expected: Tensor, tolerance: float = 2**-7) -> None:
    """Each element is held to its own size plus the mean size."""
    floor = tolerance * expected.float().abs().mean().item()
    torch.testing.assert_close(got.float(), expected.float(), rtol=tolerance, atol=floor)


def _tiles(m: int, n: int) -> Callable[[Mapping[str, int]], int]:
    return lambda chosen: cdiv(m, chosen["BM"]) * cdiv(n, chosen["BN"])


def matmul(m: int = 70, n: int = 136, k: int = 328) -> Case:
    a, b, out = halves(m, k), halves(n, k), halves(m, n)
    expected = functional.leaky_relu(a.float() @ b.float().T, 0.1)
    own = kernel("../tutorial/matmul")
    return Case(own, _tiles(m, n), (a, b, out, 0.1), poison(out), lambda: close(out, expected))


def matmul_residual(m: int = 70, n: int = 136, k: int = 328) -> Case:
    a, b, residual, out = halves(m, k), halves(n, k) * k**-0.5, halves(m, n), halves(m, n)
    expected = (a.float() @ b.float().T + residual).relu().square()
    own, arguments = kernel("matmul_residual"), (a, b, residual, out)
    return Case(own, _tiles(m, n), arguments, poison(out), lambda: close(out, expected))


def grouped(m: int = 150, experts: int = 2, n: int = 136, k: int = 200) -> Case:
    a, b, out = halves(m, k), halves(experts, n, k), halves(m, n)
    chosen, expected = torch.randint(experts, (m,)), torch.empty(m, n)
    padded = []
    for expert in range(experts):
        rows = (chosen == expert).nonzero().flatten()
        expected[rows] = a[rows].float() @ b[expert].float().T
        padded.append(functional.pad(rows, (0, -len(rows) % 128), value=-1))
    ids = torch.cat(padded).int()
    of_tiles = chosen[ids[::128].long()].int()
    return Case(
        kernel("grouped"),
        lambda it: (cdiv(n, it["BN"]), len(of_tiles)),
        (a, b, ids, of_tiles, out),
        poison(out),
        lambda: close(out, expected),
    )


def attention(heads: int = 1, tokens: int = 150, channels: int = 128) -> Case:
    q, k, v, out = (halves(heads, tokens, channels) for _ in range(4))
    exact = (it[None].float() for it in (q, k, v))
    expected = functional.scaled_dot_product_attention(*exact, is_causal=True)[0]
    return Case(
        kernel("../tutorial/attention"),
        lambda it: (cdiv(tokens, it["BM"]), heads),
        (q, k, v, out, channels**-0.5),
        poison(out),
        lambda: torch.testing.assert_close(out.float(), expected, atol=1e-2, rtol=1e-2),
    )


def norm_quant(tokens: int = 3, hidden: int = 640) -> Case:
    x, residual, new_residual = (halves(tokens, hidden) for _ in range(3))
    weight, scales = halves(hidden), torch.empty(tokens, hidden // 128)
    codes = torch.empty(tokens, hidden, dtype=torch.float8_e4m3fn)
    total = x.float() + residual
    blocks = functional.rms_norm(total, [hidden], weight.float(), 1e-6).view(tokens, -1, 128)

    def check() -> None:
        close(new_residual, total)
        close(scales, blocks.abs().amax(-1) / 448, 1e-5)
        close(codes.view_as(blocks).float() * scales[..., None], blocks, 2**-4)

    arguments = x, residual, weight, new_residual, codes, scales, 1e-6
    reset = poison(new_residual, codes, scales)
    return Case(kernel("norm_quant"), lambda _: tokens, arguments, reset, check)


def rope(tokens: int = 5, q_heads: int = 6, k_heads: int = 2, channels: int = 128) -> Case:
    first_q, q = halves(tokens, q_heads, channels), halves(tokens, q_heads, channels)
    k, v = halves(2, tokens, k_heads, channels)
    caches = halves(2, 2 * tokens, k_heads, channels)
    turns = torch.polar(torch.ones(4096, channels // 2), torch.rand(4096, channels // 2) * 6.28)
    positions, slots = torch.randint(4096, (tokens,)), torch.randperm(2 * tokens)[:tokens]
    slots[1] = -1

    def rotated(x: Tensor) -> Tensor:
        pairs = torch.complex(*x.float().chunk(2, -1)) * turns[positions, None]
        return torch.cat([pairs.real, pairs.imag], -1)

    def check() -> None:
        expected = torch.zeros(caches.shape)
        expected[:, slots[slots >= 0]] = torch.stack([rotated(k), v.float()])[:, slots >= 0]
        close(q, rotated(first_q))
        close(caches, expected)

    arguments = q, k, v, torch.cat([turns.real, turns.imag], -1), positions, slots, *caches
    return Case(
        kernel("rope"),
        lambda _: tokens,
        arguments,
        lambda: (q.copy_(first_q), caches.zero_()),
        check,
    )


def transpose(m: int = 70, n: int = 136) -> Case:
    x, out = halves(m, n), halves(n, m)
    return Case(
        kernel("transpose"),
        lambda it: (cdiv(n, it["BLOCK"]), cdiv(m, it["BLOCK"])),
        (x, out),
        poison(out),
        lambda: close(out, x.T, 0),
    )


def layer_norm_backward(rows: int = 7, columns: int = 520, blocks: int = 3) -> Case:
    x, dy, dx = (halves(rows, columns) for _ in range(3))
    weight, shares = halves(columns), torch.empty(2, blocks, columns)
    leaves = [it.float().requires_grad_() for it in (x, weight, weight)]
    y, mean, rstd = torch.native_layer_norm(leaves[0], [columns], leaves[1], leaves[2], 1e-5)
    gradients = torch.autograd.grad(y, leaves, dy.float())

    def check() -> None:
        for got, expected in zip((dx, *shares.sum(1)), gradients, strict=True):
            close(got, expected)

    arguments = x, dy, weight, mean.detach().flatten(), rstd.detach().flatten(), dx, shares
    return Case(
        kernel("layer_norm_backward"), lambda _: blocks, arguments, poison(dx, shares), check
    )


def cumsum(rows: int = 3, columns: int = 2501) -> Case:
    x, out = torch.randn(2, rows, columns)
    expected = x.double().cumsum(1)
    return Case(
        kernel("cumsum"), lambda _: rows, (x, out), poison(out), lambda: close(out, expected, 1e-4)
    )


def histogram(length: int = 5001, bins: int = 20) -> Case:
    x, counts = torch.randint(bins, (length,)).int(), torch.empty(bins, dtype=torch.int32)
    return Case(
        kernel("histogram"),
        lambda it: cdiv(length, it["BLOCK"]),
        (x, counts),
        counts.zero_,
        lambda: close(counts, torch.bincount(x, minlength=bins), 0),
    )


def topk(rows: int = 7, columns: int = 200, k: int = 6) -> Case:
    x, values = torch.randn(rows, columns), torch.empty(rows, k)
    indices = torch.empty(rows, k, dtype=torch.int64)

    def check() -> None:
        close(values, x.topk(k).values, 0)
        close(x.gather(1, indices), values, 0)

    arguments, reset = (x, values, indices), poison(values, indices)
    return Case(kernel("topk"), lambda it: cdiv(rows, it["ROWS"]), arguments, reset, check)


ALL: Sequence[Callable[..., Case]] = (
    matmul_residual,
    grouped,
    attention,
    norm_quant,
    rope,
    transpose,
    layer_norm_backward,
    cumsum,
    histogram,
    topk,
)


def main(target: str = "sm_90a") -> None:
    if torch.cuda.is_available():
        torch.set_default_device("cuda")
    else:
        warpsmith.emulate(target)
    for make in ALL:
        case = make()
        case.reset()
        case.run()
        case.check()
        print(f"{make.__name__} matches")


if __name__ == "__main__":
    main(*sys.argv[1:])
