"""Times a whole FP8 layer from bf16 tokens, with its gate, and shows where the time goes.

The model is Qwen3.5-35B, whose small experts leave the most to the kernels around the GEMMs.
"""

from __future__ import annotations

import argparse
import statistics

import torch
from common import (
    Call,
    Pair,
    dequantize,
    draw_tokens,
    random_fp8,
    require_close,
    seeded,
    time_alternately,
)
from torch import Tensor
from warpsmith import moe

EXPERTS, TOP_K, HIDDEN, INTERMEDIATE = 256, 8, 2048, 512
CHECKED_TOKENS = 16


def reference(x: Tensor, logits: Tensor, gate_up: Pair, down: Pair) -> Tensor:
    weights, ids = logits.softmax(-1).topk(TOP_K)
    out = torch.zeros_like(x)
    for expert in ids.unique().tolist():
        rows, slots = torch.where(ids == expert)
        first, second = (dequantize((w[expert], s[expert]), 128) for w, s in (gate_up, down))
        gate, up = (x[rows] @ first.T).chunk(2, dim=-1)
        out[rows] += (torch.nn.functional.silu(gate) * up) @ second.T * weights[rows, slots, None]
    return out / weights.sum(-1, keepdim=True)


def kernel_times(call: Call, calls: int) -> str:
    """Kernels overlap, so each is charged from the end of the one before."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for index in range(2 * calls):
            call(index)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        graph.replay()
        torch.cuda.synchronize()
    ends = sorted(
        (it.time_range.end, it.name) for it in profile.events() if it.device_type.name == "CUDA"
    )
    each = len(ends) // (2 * calls)

    def time(place: int) -> float:
        return float(
            statistics.median(
                ends[i][0] - ends[i - 1][0] for i in range(each + place, len(ends), each)
            )
        )

    return ", ".join(f"{ends[place][1]} {time(place):.1f}" for place in range(each))


def time_layer(tokens: int, skew: float, gate: Tensor, weights: tuple[Pair, Pair]) -> None:
    # Each call has other tokens, so that few of them find their experts in the L2 cache.
    calls = 16 if tokens <= 8 else 2
    batches = torch.randn(calls, tokens, HIDDEN, device="cuda").bfloat16()
    bias = skew * torch.randn(EXPERTS, device="cuda")
    router = moe.Router("softmax", TOP_K, renormalize=True)
    layer = moe.Layer(
        moe.Mlp.fused(*weights), gate=gate, gate_bias=bias if skew else None, router=router
    )
    out = torch.full_like(batches[0], torch.nan)
    room = out.new_empty(layer.workspace_bytes(tokens), dtype=torch.uint8)

    def call(index: int) -> object:
        return layer(batches[index % calls], out=out, workspace=room)

    call(0)
    x = batches[0, -CHECKED_TOKENS:].float()
    expected = reference(x, x @ gate.float().T + bias, *weights)
    require_close("the layer", out[-CHECKED_TOKENS:], expected, 0.006)
    (time,) = time_alternately({"layer": call}, calls).values()
    print(f"{tokens:>6} tokens: {time:7.1f} us ({kernel_times(call, calls)})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--tokens", type=int, nargs="+", help="in place of 1, 8192 and drawn counts"
    )
    parser.add_argument(
        "--skew", type=float, default=0.0, help="deviation of a bias on the logits, which have 1"
    )
    arguments, rng = seeded(parser)
    gate = (torch.randn(EXPERTS, HIDDEN, device="cuda") * HIDDEN**-0.5).bfloat16()
    weights = (
        random_fp8((EXPERTS, 2 * INTERMEDIATE, HIDDEN), 128, HIDDEN**-0.5),
        random_fp8((EXPERTS, HIDDEN, INTERMEDIATE), 128, INTERMEDIATE**-0.5),
    )
    for tokens in arguments.tokens or sorted({1, *draw_tokens(rng, 6), 8192}):
        time_layer(tokens, arguments.skew, gate, weights)


if __name__ == "__main__":
    main()
