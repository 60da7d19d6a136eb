"""Times Warpsmith's staged FP8 layer beside DeepGEMM's fused one, on one rank.

Both sides start from tokens that are already quantised and routed.
"""

from __future__ import annotations

import os
import tempfile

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
from warpsmith import moe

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


def time_case(tokens: int, gate_up: Pair, down: Pair) -> tuple[float, float, float]:
    """Our time, the peer's, and our workspace as a share of the intermediate tensors."""
    x = random_fp8((tokens, HIDDEN), 1)
    weights, ids = torch.rand(tokens, EXPERTS, device="cuda").topk(TOP_K)
    out = torch.empty(tokens, HIDDEN, dtype=torch.bfloat16, device="cuda")

    layer = moe.Layer(moe.Mlp.fused(gate_up, down))
    workspace = torch.empty(layer.workspace_bytes(tokens, TOP_K), dtype=torch.uint8, device="cuda")

    group = torch.distributed.group.WORLD
    buffer = deep_gemm.get_symm_buffer_for_mega_moe(
        group, EXPERTS, tokens, TOP_K, HIDDEN, INTERMEDIATE
    )
    transformed = deep_gemm.transform_weights_for_mega_moe_sm90(gate_up, down)
    fields = buffer.x, buffer.x_sf, buffer.topk_idx, buffer.topk_weights
    for field, values in zip(fields, (*x, ids, weights), strict=True):
        field[:tokens] = values

    sides: dict[str, Call] = {
        "Warpsmith": lambda _: layer(x, ids, weights, out=out, workspace=workspace),
        "DeepGEMM": lambda _: deep_gemm.fp8_mega_moe(out, *transformed, buffer),
    }
    expected = reference(x, ids, weights, gate_up, down)
    for name, call in sides.items():
        out.fill_(torch.nan)
        call(0)
        require_close(name, out, expected, 0.003)
    ours, theirs = time_alternately(sides, calls=4).values()

    # Sorted tokens and hidden activations in FP8 with their scales, and bf16 expert outputs.
    intermediates = tokens * TOP_K * ((HIDDEN + INTERMEDIATE) * (1 + 4 / 128) + 2 * HIDDEN)
    return ours, theirs, workspace.numel() / intermediates


def main() -> None:
    print(describe_machine())
    torch.manual_seed(0)
    gate_up = random_fp8((EXPERTS, 2 * INTERMEDIATE, HIDDEN), 128, HIDDEN**-0.5)
    down = random_fp8((EXPERTS, HIDDEN, INTERMEDIATE), 128, INTERMEDIATE**-0.5)

    print(f"{EXPERTS} experts, top-{TOP_K}, hidden {HIDDEN}, intermediate {INTERMEDIATE}, us")
    print(f"{'tokens':>6} {'Warpsmith':>10} {'DeepGEMM':>10}   ratio  workspace / intermediates")
    ratios = []
    for tokens in TOKENS:
        ours, theirs, share = time_case(tokens, gate_up, down)
        ratios.append(theirs / ours)
        print(
            f"{tokens:>6} {ours:>10.1f} {theirs:>10.1f}  {ratios[-1]:5.2f}x  {share:.2f}x",
            flush=True,
        )
    summarize("FP8 layer", ratios)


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
