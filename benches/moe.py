"""Times the FP8 layer, fused and staged, beside DeepGEMM's `fp8_mega_moe` on one rank.

All sides start from tokens that are already quantised and routed.
"""

from __future__ import annotations

import argparse
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import deep_gemm
import torch
from common import (
    Call,
    Pair,
    dequantize,
    draw_tokens,
    random_fp8,
    require_close,
    seeded,
    summarize,
    time_alternately,
)
from torch import Tensor
from warpsmith import Group, ep, moe


class Model(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    intermediate: int


# Of DeepSeek-V3, the experts that one rank of eight holds.
MODELS = {
    "deepseek-v3": Model(32, 8, 7168, 2048),
    "qwen3-235b": Model(128, 8, 4096, 1536),
    "mixtral-8x7b": Model(8, 2, 4096, 14336),
}
PEER_MAX_INTERMEDIATE = 4096


def reference(x: Pair, ids: Tensor, weights: Tensor, gate_up: Pair, down: Pair) -> Tensor:
    tokens = dequantize(x, 1)
    out = torch.zeros_like(tokens)
    for expert in range(len(down[0])):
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


def random_weights(model: Model) -> tuple[Pair, Pair]:
    experts, _, hidden, intermediate = model
    return (
        random_fp8((experts, 2 * intermediate, hidden), 128, hidden**-0.5),
        random_fp8((experts, hidden, intermediate), 128, intermediate**-0.5),
    )


class Case:
    """One batch, and each side's call on it."""

    def __init__(self, model: Model, tokens: int, weights: tuple[Pair, Pair]) -> None:
        self.model, self.tokens, self.weights = model, tokens, weights
        choice = torch.rand(tokens, model.experts, device="cuda").topk(model.top_k)
        self.batch = random_fp8((tokens, model.hidden), 1), choice.indices, choice.values
        self.out = torch.empty(tokens, model.hidden, dtype=torch.bfloat16, device="cuda")

    def exchange(self, fused: bool) -> ep.Exchange:
        (group,) = Group.of_threads(["cuda"])
        experts, top_k, hidden, _ = self.model
        return ep.Exchange(
            group, experts=experts, top_k=top_k, hidden=hidden, max_tokens=self.tokens, fused=fused
        )

    def ours(self, exchange: ep.Exchange | None) -> Call:
        layer = moe.Layer(moe.Mlp.fused(*self.weights), exchange=exchange)
        size = layer.workspace_bytes(self.tokens, self.model.top_k)
        room = self.out.new_empty(size, dtype=torch.uint8)
        return lambda _: layer(*self.batch, out=self.out, workspace=room)

    def peer(self) -> Call:
        experts, *sizes = self.model
        buffer = deep_gemm.get_symm_buffer_for_mega_moe(
            torch.distributed.group.WORLD, experts, self.tokens, *sizes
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
        }
        if self.model.intermediate <= PEER_MAX_INTERMEDIATE:
            sides["DeepGEMM"] = self.peer()
        expected = reference(*self.batch, *self.weights)
        for name, call in sides.items():
            self.out.fill_(torch.nan)
            call(0)
            require_close(name, self.out, expected, 0.003)
        return time_alternately(sides, calls=4)


def compare(name: str, model: Model, counts: list[int]) -> None:
    weights = random_weights(model)
    print(f"{name}: {model}, us")
    cases = []
    for tokens in counts:
        cases.append(Case(model, tokens, weights).time())
        print(f"{tokens:>6}", *(f"{side} {us:.1f}" for side, us in cases[-1].items()), flush=True)
    for side in ("fused", "staged", "local") if "DeepGEMM" in cases[0] else ():
        summarize(side, [case["DeepGEMM"] / case[side] for case in cases])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS)
    parser.add_argument("--tokens", type=int, nargs="+", help="in place of drawn counts")
    arguments, rng = seeded(parser)
    only = arguments.model
    with one_rank():
        for name in [only] if only else MODELS:
            compare(name, MODELS[name], arguments.tokens or draw_tokens(rng, 8, 4096))


if __name__ == "__main__":
    main()
