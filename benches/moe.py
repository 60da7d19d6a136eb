"""Times the FP8 layer, fused and staged, beside DeepGEMM's `fp8_mega_moe` on one rank.

All sides start from tokens that are already quantised and routed.
"""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import deep_gemm
import torch
from common import (
    Call,
    Pair,
    dequantize,
    describe_machine,
    random_fp8,
    require_close,
    summarize,
    time_alternately,
)
from torch import Tensor
from warpsmith import Group, ep, moe

EXPERTS, TOP_K, HIDDEN, INTERMEDIATE = 32, 8, 7168, 2048
TOKENS = [1, 16, 128, 512, 4096]


def reference(x: Pair, ids: Tensor, weights: Tensor, gate_up: Pair, down: Pair) -> Tensor:
    tokens = dequantize(x, 1)
    out = torch.zeros_like(tokens)
    for expert in range(EXPERTS):
        rows, slots = torch.where(ids == expert)
        first, second = (dequantize((w[expert], s[expert]), 128) for w, s in (gate_up, down))
        gate, up = (tokens[rows] @ first.T).chunk(2, dim=-1)
        result = (torch.nn.functional.silu(gate) * up) @ second.T
        out.index_add_(0, rows, result * weights[rows, slots, None])
    return out


@contextmanager
def one_rank() -> Iterator[None]:
    """The process group that the peer needs."""
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.distributed.init_process_group(
            "nccl", f"file://{folder}/store", rank=0, world_size=1, device_id=torch.device("cuda:0")
        )
        try:
            yield
        finally:
            torch.distributed.destroy_process_group()


def random_weights() -> tuple[Pair, Pair]:
    return (
        random_fp8((EXPERTS, 2 * INTERMEDIATE, HIDDEN), 128, HIDDEN**-0.5),
        random_fp8((EXPERTS, HIDDEN, INTERMEDIATE), 128, INTERMEDIATE**-0.5),
    )


class Case:
    """One batch, and each side's call on it."""

    def __init__(self, tokens: int, weights: tuple[Pair, Pair]) -> None:
        self.tokens, self.weights = tokens, weights
        choice = torch.rand(tokens, EXPERTS, device="cuda").topk(TOP_K)
        self.batch = random_fp8((tokens, HIDDEN), 1), choice.indices, choice.values
        self.out = torch.empty(tokens, HIDDEN, dtype=torch.bfloat16, device="cuda")

    def exchange(self, fused: bool) -> ep.Exchange:
        (group,) = Group.of_threads(["cuda"])
        return ep.Exchange(
            group, experts=EXPERTS, top_k=TOP_K, hidden=HIDDEN, max_tokens=self.tokens, fused=fused
        )

    def ours(self, exchange: ep.Exchange | None) -> Call:
        layer = moe.Layer(moe.Mlp.fused(*self.weights), exchange=exchange)
        room = self.out.new_empty(layer.workspace_bytes(self.tokens, TOP_K), dtype=torch.uint8)
        return lambda _: layer(*self.batch, out=self.out, workspace=room)

    def peer(self) -> Call:
        buffer = deep_gemm.get_symm_buffer_for_mega_moe(
            torch.distributed.group.WORLD, EXPERTS, self.tokens, TOP_K, HIDDEN, INTERMEDIATE
        )
        transformed = deep_gemm.transform_weights_for_mega_moe_sm90(*self.weights)
        x, *routing = self.batch
        fields = buffer.x, buffer.x_sf, buffer.topk_idx, buffer.topk_weights
        for field, values in zip(fields, (*x, *routing), strict=True):
            field[: self.tokens] = values
        return lambda _: deep_gemm.fp8_mega_moe(self.out, *transformed, buffer)

    def time(self) -> dict[str, float]:
        sides = {
            "fused": self.ours(self.exchange(fused=True)),
            "staged": self.ours(self.exchange(fused=False)),
            "local": self.ours(None),
            "DeepGEMM": self.peer(),
        }
        expected = reference(*self.batch, *self.weights)
        for name, call in sides.items():
            self.out.fill_(torch.nan)
            call(0)
            require_close(name, self.out, expected, 0.003)
        return time_alternately(sides, calls=4)


def main() -> None:
    print(describe_machine())
    torch.manual_seed(0)
    weights = random_weights()
    print(f"{EXPERTS} experts, top-{TOP_K}, hidden {HIDDEN}, intermediate {INTERMEDIATE}, us")
    cases = []
    for tokens in TOKENS:
        cases.append(Case(tokens, weights).time())
        print(f"{tokens:>6}", *(f"{side} {us:.1f}" for side, us in cases[-1].items()), flush=True)
    for side in ("fused", "staged", "local"):
        summarize(side, [case["DeepGEMM"] / case[side] for case in cases])


if __name__ == "__main__":
    with one_rank():
        main()
