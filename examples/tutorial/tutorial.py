"""The kernels of docs/tutorial.md, checked against PyTorch. Without a GPU they are emulated."""

import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
import warpsmith
from torch import Tensor
from torch.nn import functional

HERE = Path(__file__).parent
ADD, SOFTMAX, MATMUL, ATTENTION, ALL_REDUCE_NORM = (
    warpsmith.Kernel(HERE / f"{name}.cu")
    for name in ("add", "softmax", "matmul", "attention", "all_reduce_norm")
)
RELU2 = warpsmith.Epilogue(HERE / "relu2.cu")


def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def add(x: Tensor, y: Tensor) -> Tensor:
    out = torch.empty_like(x)
    ADD[cdiv(len(x), 1024)](x, y, out, BLOCK=1024)
    return out


def softmax(x: Tensor) -> Tensor:
    rows, columns = x.shape
    # Powers of two keep the variants few.
    block = 1 << (columns - 1).bit_length()
    out = torch.empty_like(x)
    SOFTMAX[rows](x, out, BLOCK=block, THREADS=min(max(block // 16, 64), 1024))
    return out


def matmul(a: Tensor, b: Tensor, slope: float) -> Tensor:
    def grid(chosen: Mapping[str, int]) -> int:
        return cdiv(len(a), chosen["BM"]) * cdiv(len(b), chosen["BN"])

    out = a.new_empty(len(a), len(b))
    MATMUL[grid](a, b, out, slope)
    return out


def attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    heads, tokens, channels = q.shape
    out = torch.empty_like(q)
    ATTENTION[cdiv(tokens, 128), heads](q, k, v, out, channels**-0.5)
    return out


def all_reduce_norm(group: warpsmith.Group, x: Tensor, weight: Tensor, out: Tensor) -> None:
    """`x` is a tensor of `group.zeros`."""
    ALL_REDUCE_NORM[min(len(x), group.max_blocks)](group.peers(x), weight, out, 1e-6)


def on_rank(group: warpsmith.Group, x: Tensor, out: Tensor, weight: Tensor) -> None:
    """These ranks are threads, so each needs a stream of its own."""
    with torch.cuda.stream(torch.cuda.Stream() if x.is_cuda else None):
        all_reduce_norm(group, group.zeros(x.shape, dtype=x.dtype).copy_(x), weight, out)
        if x.is_cuda:
            torch.cuda.current_stream().synchronize()
    group.check()


def check(name: str, got: Tensor, expected: Tensor, tolerance: float | None = None) -> None:
    torch.testing.assert_close(got, expected.to(got.dtype), atol=tolerance, rtol=tolerance)
    print(f"{name} matches")


def main(target: str = "sm_90a") -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        warpsmith.emulate(target)
    halves = partial(torch.randn, dtype=torch.bfloat16, device=device)

    x, y = torch.randn(2, 5000, device=device)
    check("add", add(x, y), x + y)

    logits = torch.randn(9, 781, device=device)
    check("softmax", softmax(logits), logits.softmax(-1))

    a, b, residual = halves(70, 136), halves(136, 136), halves(70, 136)
    product = a.float() @ b.float().T
    check("matmul", matmul(a, b, 0.1), functional.leaky_relu(product, 0.1))
    result = warpsmith.gemm(a, b, epilogue=RELU2(residual))
    check("relu2", torch.as_tensor(result), (product + residual).relu().square())

    q, k, v = halves(3, 2, 200, 64)
    expected = functional.scaled_dot_product_attention(
        q.float(), k.float(), v.float(), is_causal=True
    )
    check("attention", attention(q, k, v), expected, 1e-2)

    parts, outs, weight = halves(2, 5, 512), halves(2, 5, 512), halves(512)
    expected = functional.rms_norm(parts.float().sum(0), [512], weight.float(), 1e-6)
    groups = warpsmith.Group.of_threads([device] * 2)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(partial(on_rank, weight=weight), groups, parts, outs))
    check("all_reduce_norm", outs, expected.expand_as(outs))


if __name__ == "__main__":
    main(*sys.argv[1:])
