"""Times the FP8 layer, fused and staged, beside DeepGEMM's `fp8_mega_moe` on one rank.

All sides start from tokens that are already quantised and routed.
"""

from __future__ import annotations

import os
import tempfile
import time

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


def make_exchange(group: Group, tokens: int, fused: bool) -> ep.Exchange:
    sizes = {"experts": EXPERTS, "top_k": TOP_K, "hidden": HIDDEN, "max_tokens": tokens}
    return ep.Exchange(group, **sizes, dtype="bf16", fused=fused)


def time_case(tokens: int, gate_up: Pair, down: Pair) -> dict[str, float]:
    x = random_fp8((tokens, HIDDEN), 1)
    weights, ids = torch.rand(tokens, EXPERTS, device="cuda").topk(TOP_K)
    out = torch.empty(tokens, HIDDEN, dtype=torch.bfloat16, device="cuda")

    def ours(exchange: ep.Exchange | None) -> Call:
        layer = moe.Layer(moe.Mlp.fused(gate_up, down), exchange=exchange)
        workspace = out.new_empty(layer.workspace_bytes(tokens, TOP_K), dtype=torch.uint8)
        return lambda _: layer(x, ids, weights, out=out, workspace=workspace)

    buffer = deep_gemm.get_symm_buffer_for_mega_moe(
        torch.distributed.group.WORLD, EXPERTS, tokens, TOP_K, HIDDEN, INTERMEDIATE
    )
    transformed = deep_gemm.transform_weights_for_mega_moe_sm90(gate_up, down)
    fields = buffer.x, buffer.x_sf, buffer.topk_idx, buffer.topk_weights
    for field, values in zip(fields, (*x, ids, weights), strict=True):
        field[:tokens] = values

    (group,) = Group.of_threads(["cuda"])
    sides: dict[str, Call] = {
        "fused": ours(make_exchange(group, tokens, True)),
        "staged": ours(make_exchange(group, tokens, False)),
        "local": ours(None),
        "DeepGEMM": lambda _: deep_gemm.fp8_mega_moe(out, *transformed, buffer),
    }
    expected = reference(x, ids, weights, gate_up, down)
    for name, call in sides.items():
        out.fill_(torch.nan)
        started = time.perf_counter()
        call(0)
        if name == "DeepGEMM" and tokens == TOKENS[0]:
            print(f"DeepGEMM's first call takes {time.perf_counter() - started:.2f} s")
        require_close(name, out, expected, 0.003)
    return time_alternately(sides, calls=4)


def main() -> None:
    print(describe_machine())
    torch.manual_seed(0)
    gate_up = random_fp8((EXPERTS, 2 * INTERMEDIATE, HIDDEN), 128, HIDDEN**-0.5)
    down = random_fp8((EXPERTS, HIDDEN, INTERMEDIATE), 128, INTERMEDIATE**-0.5)

    print(f"{EXPERTS} experts, top-{TOP_K}, hidden {HIDDEN}, intermediate {INTERMEDIATE}, us")
    cases = []
    for tokens in TOKENS:
        cases.append(time_case(tokens, gate_up, down))
        print(f"{tokens:>6}", *(f"{side} {us:.1f}" for side, us in cases[-1].items()), flush=True)
    for side in ("fused", "staged", "local"):
        summarize(side, [case["DeepGEMM"] / case[side] for case in cases])


if __name__ == "__main__":
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    with tempfile.TemporaryDirectory() as folder:
        torch.distributed.init_process_group(
            "nccl", f"file://{folder}/store", rank=0, world_size=1, device_id=torch.device("cuda:0")
        )
        try:
            main()
        finally:
            torch.distributed.destroy_process_group()
