"""FP8 with a scale for each 128 channels, in plain PyTorch."""

import torch
from torch import Tensor

_BLOCK = 128


def per_token_cast_to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    tokens, hidden = x.shape
    count = -(-hidden // _BLOCK)
    blocks = torch.nn.functional.pad(x.float(), (0, -hidden % _BLOCK)).view(tokens, count, _BLOCK)
    largest = blocks.abs().amax(2).clamp(min=1e-4)
    # Dividing a plain number by a tensor would round twice.
    factors = torch.full_like(largest, 448.0) / largest
    values = (blocks * factors.unsqueeze(2)).to(torch.float8_e4m3fn)
    return values.flatten(1)[:, :hidden].contiguous(), largest * (1 / 448)


def per_token_cast_back(x_fp8: Tensor, x_scales: Tensor) -> Tensor:
    """The scales are float32, or int32 with four exponents each."""
    if x_scales.dtype == torch.int32:
        shifts = torch.arange(0, 32, 8, dtype=torch.int32, device=x_scales.device)
        x_scales = (((x_scales.unsqueeze(2) >> shifts) & 0xFF) << 23).flatten(1).view(torch.float32)
    factors = x_scales.repeat_interleave(_BLOCK, 1)[:, : x_fp8.shape[1]]
    return x_fp8.float().mul_(factors).bfloat16()
