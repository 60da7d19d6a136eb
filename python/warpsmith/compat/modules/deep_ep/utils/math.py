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


def _by_channel(of_blocks: Tensor, channels: int) -> Tensor:
    return of_blocks[:, torch.arange(channels, device=of_blocks.device) // _BLOCK]


def per_token_cast_to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """The rule of a dispatch's own cast, so that the scripts can compare bits."""
    limit, wide = torch.finfo(torch.float8_e4m3fn).max, x.float()
    peaks = torch.stack([block.abs().amax(1) for block in wide.split(_BLOCK, 1)], 1).clamp(min=1e-4)
    # A plain number over a tensor is a reciprocal and a product, which rounds twice.
    gains = peaks.new_tensor(limit) / peaks
    codes = (wide * _by_channel(gains, x.shape[1])).to(torch.float8_e4m3fn)
    return codes.contiguous(), peaks * (1 / limit)


def per_token_cast_back(x_fp8: Tensor, x_scales: Tensor) -> Tensor:
    """The scales are float32, or int32 with four exponents each, in any shape of the right size."""
    values = x_fp8.float()
    if values.numel() > 0:
        scales = x_scales.reshape(len(values), -1)
        if not scales.is_floating_point():
            exponents = torch.stack([scales >> shift & 0xFF for shift in (0, 8, 16, 24)], -1)
            scales = (exponents.flatten(1) << 23).view(torch.float32)
        values = values * _by_channel(scales, values.shape[1])
    return values.bfloat16()


def calc_diff(x: Tensor, y: Tensor) -> float:
    return dissimilarity(x.double() + 1, y.double() + 1)


def hash_tensor(t: Tensor) -> int:
    """The same for any order of its rows."""
    return int(t.contiguous().view(torch.int32).sum().item())


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def __getattr__(name: str) -> Any:
    return DEEP_EP.missing(f"utils.math.{name}")
