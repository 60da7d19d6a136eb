"""DeepSeek-V3's MoE layer with random FP8 weights and 32 of its 256 experts, from PyTorch."""

import torch
from warpsmith import moe

TOKENS, HIDDEN, INTERMEDIATE, EXPERTS = 128, 7168, 2048, 32


def projection(*shape: int) -> tuple[torch.Tensor, torch.Tensor]:
    """FP8 values and a scale for each 128x128 block, as a checkpoint stores them."""
    *lead, rows, columns = shape
    scales = torch.full((*lead, rows // 128, columns // 128), columns**-0.5)
    return torch.randn(shape, dtype=torch.bfloat16).to(torch.float8_e4m3fn), scales


def mlp(*lead: int) -> moe.Mlp:
    gate_up = projection(*lead, 2 * INTERMEDIATE, HIDDEN)
    return moe.Mlp.fused(gate_up, projection(*lead, HIDDEN, INTERMEDIATE))


torch.set_default_device("cuda")
bias = torch.zeros(EXPERTS)
layer = moe.Layer(
    mlp(EXPERTS),
    shared=mlp(),
    gate=torch.randn(EXPERTS, HIDDEN, dtype=torch.bfloat16) * HIDDEN**-0.5,
    router=moe.Router("sigmoid", 8, bias=bias, groups=8, top_groups=4, renormalize=True, scale=2.5),
)
out = layer(torch.randn(TOKENS, HIDDEN, dtype=torch.bfloat16))
print(f"{list(out.shape)} {out.dtype}, root mean square {out.float().square().mean().sqrt():.3f}")
