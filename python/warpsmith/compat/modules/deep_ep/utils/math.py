"""Casts and comparisons in plain PyTorch. FP8 has a scale for each 128 channels."""

from typing import Any

import torch
from torch import Tensor
from warpsmith.compat._measure import count_bytes, dissimilarity
from warpsmith.compat._ranks import round_up as align
from warpsmith.compat._upstream import DEEP_EP

__all__ = [
    "align",
    "calc_diff",
    "ceil_div",
    "count_bytes",
    "hash_tensor",
    "per_token_cast_back",
    "per_token_cast_to_fp8",
]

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
    """The scales are float32, or int32 with four exponents each, in any shape of the right size."""
    if x_fp8.numel() == 0:
        return x_fp8.bfloat16()
    scales = x_scales.flatten()
    if scales.dtype == torch.int32:
        scales = (scales.contiguous().view(torch.uint8).int() << 23).view(torch.float32)
    tokens, hidden = x_fp8.shape
    factors = scales.view(tokens, -1).repeat_interleave(_BLOCK, 1)[:, :hidden]
    return x_fp8.float().mul_(factors).bfloat16()


def calc_diff(x: Tensor, y: Tensor) -> float:
    return dissimilarity(x.double() + 1, y.double() + 1)


def hash_tensor(t: Tensor) -> int:
    """The same for any order of its rows."""
    return int(t.contiguous().view(torch.int32).sum().item())


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def __getattr__(name: str) -> Any:
    return DEEP_EP.missing(f"utils.math.{name}")
