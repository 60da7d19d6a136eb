"""The kernels of docs/tutorial.md, checked against PyTorch. Without a GPU they are emulated."""

import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import warpsmith
from torch import Tensor

HERE = Path(__file__).parent
ADD, SOFTMAX, MATMUL, PASS_ON = (
    warpsmith.Kernel(HERE / f"{name}.cu") for name in ("add", "softmax", "matmul", "pass_on")
)


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def add(x: Tensor, y: Tensor) -> Tensor:
    out = torch.empty_like(x)
    ADD[blocks(len(x), 1024)](x, y, out, BLOCK=1024)
    return out


def softmax(x: Tensor) -> Tensor:
    rows, columns = x.shape
    # Powers of two keep the variants few.
    block = 1 << (columns - 1).bit_length()
    out = torch.empty_like(x)
    SOFTMAX[rows](x, out, BLOCK=block, THREADS=min(max(block // 16, 64), 1024))
    return out


def matmul(a: Tensor, b: Tensor, slope: float) -> Tensor:
    def grid(chosen: Mapping[str, int]) -> tuple[int, int]:
        return blocks(len(a), chosen["M"]), blocks(len(b), chosen["N"])

    out = a.new_empty(len(a), len(b))
    MATMUL[grid](a, b, out, slope)
    return out


def pass_on(group: warpsmith.Group, x: Tensor) -> Tensor:
    """The previous rank's `x`."""
    collectives = warpsmith.Collectives(group, [x.dtype], scratch_bytes=8 << 20)
    inbox = group.zeros(x.shape, dtype=x.dtype)
    PASS_ON[blocks(len(x), 1024)](x, group.peers(inbox))
    collectives.barrier()
    return inbox


def on_rank(group: warpsmith.Group, x: Tensor) -> Tensor:
    """These ranks are threads, so each needs a stream of its own."""
    if not x.is_cuda:
        return pass_on(group, x)
    with torch.cuda.stream(torch.cuda.Stream()):
        inbox = pass_on(group, x)
        torch.cuda.current_stream().synchronize()
    group.check()
    return inbox


def main(target: str = "sm_90a") -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        warpsmith.emulate(target)

    x, y = torch.randn(2, 5000, device=device)
    torch.testing.assert_close(add(x, y), x + y)
    print("add matches")

    logits = torch.randn(9, 781, device=device)
    torch.testing.assert_close(softmax(logits), logits.softmax(-1))
    print("softmax matches")

    a, b = (torch.randn(rows, 136, dtype=torch.bfloat16, device=device) for rows in (70, 136))
    expected = torch.nn.functional.leaky_relu(a.float() @ b.float().T, 0.1)
    torch.testing.assert_close(matmul(a, b, 0.1), expected.bfloat16())
    print("matmul matches")

    groups = warpsmith.Group.of_threads([device] * 2)
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(on_rank, groups, (x, y))
    assert torch.equal(first, y) and torch.equal(second, x)
    print("pass_on matches")


if __name__ == "__main__":
    main(*sys.argv[1:])
