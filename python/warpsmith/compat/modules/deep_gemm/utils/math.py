"""Casts to FP8 in plain PyTorch, for making a GEMM's operands."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from warpsmith.compat._upstream import DEEP_GEMM

__all__ = [
    "align",
    "ceil_div",
    "ceil_to_ue8m0",
    "pack_ue8m0_to_int",
    "per_block_cast_to_fp8",
    "per_channel_cast_to_fp8",
    "per_custom_dims_cast_to_fp8",
    "per_token_cast_to_fp8",
    "unpack_ue8m0_from_int",
]
KNOWN = ["per_token_cast_to_fp4", "transpose_packed_fp4", "cast_back_from_fp4"]

_MANTISSA_BITS = 23


def ceil_div(x: int, y: int) -> int:
    return -(-x // y)


def align(x: int, y: int) -> int:
    return ceil_div(x, y) * y


def ceil_to_ue8m0(x: Tensor) -> Tensor:
    """The least normal power of two that is no smaller in magnitude."""
    bounded = x.float().abs().clamp(2.0**-126, 2.0**127)
    mantissa = (1 << _MANTISSA_BITS) - 1
    return (bounded.view(torch.int32) + mantissa & ~mantissa).view(torch.float32)


def pack_ue8m0_to_int(x: Tensor) -> Tensor:
    """Powers of two as int32 words of four exponents."""
    return x.contiguous().to(torch.float8_e8m0fnu).view(torch.int32)


def unpack_ue8m0_from_int(packed_sf: Tensor) -> Tensor:
    exponents = packed_sf.flatten().view(torch.uint8).view(*packed_sf.shape[:-1], -1)
    return (exponents.int() << _MANTISSA_BITS).view(torch.float32)


def _cast(x: Tensor, block: Sequence[int], use_ue8m0: bool) -> tuple[Tensor, Tensor]:
    """One scale for each `block`, which has a length along every axis of `x`."""
    largest = x.float().abs()
    for axis, length in enumerate(block):
        padding = [0, 0] * (x.dim() - 1 - axis) + [0, -x.shape[axis] % length]
        padded = torch.nn.functional.pad(largest, padding)
        largest = padded.unflatten(axis, (padded.shape[axis] // length, length)).amax(axis + 1)
    scales = largest.clamp(min=1e-4) / torch.finfo(torch.float8_e4m3fn).max
    scales = ceil_to_ue8m0(scales) if use_ue8m0 else scales
    factors = scales.reciprocal()
    for axis, length in enumerate(block):
        factors = factors.repeat_interleave(length, axis).narrow(axis, 0, x.shape[axis])
    return (x * factors).to(torch.float8_e4m3fn).contiguous(), scales


def per_token_cast_to_fp8(
    x: Tensor, use_ue8m0: bool, gran_k: int = 128, use_packed_ue8m0: bool = False
) -> tuple[Tensor, Tensor]:
    if use_packed_ue8m0 and not use_ue8m0:
        raise ValueError("use_packed_ue8m0: needs use_ue8m0")
    values, scales = _cast(x, (1, gran_k), use_ue8m0)
    if use_packed_ue8m0:
        whole_words = torch.nn.functional.pad(scales, (0, -scales.shape[1] % 4), value=1.0)
        return values, pack_ue8m0_to_int(whole_words)
    return values, scales


def per_channel_cast_to_fp8(x: Tensor, use_ue8m0: bool, gran_k: int = 128) -> tuple[Tensor, Tensor]:
    return _cast(x, (gran_k, 1), use_ue8m0)


def per_block_cast_to_fp8(x: Tensor, use_ue8m0: bool, gran_k: int = 128) -> tuple[Tensor, Tensor]:
    return _cast(x, (gran_k, gran_k), use_ue8m0)


def per_custom_dims_cast_to_fp8(
    x: Tensor, dims: Sequence[int], use_ue8m0: bool
) -> tuple[Tensor, Tensor]:
    """One scale for each index along `dims`."""
    block = [1 if axis in dims else length for axis, length in enumerate(x.shape)]
    values, scales = _cast(x, block, use_ue8m0)
    return values, scales.squeeze()


def __getattr__(name: str) -> Any:
    return DEEP_GEMM.missing(f"utils.math.{name}", KNOWN)
