"""The ways in which checkpoints lay int4 out, eight codes to an int32."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ._torch import torch
from ._weights import sides

if TYPE_CHECKING:
    from torch import Tensor

_LAYOUTS = "compressed-tensors", "awq", "gptq", "gptq_v2"
# Where in its word AWQ keeps each of eight channels.
_AWQ_PLACES = 0, 4, 1, 5, 2, 6, 3, 7


def _bytes(name: str, words: Tensor) -> Tensor:
    sides(name, words)
    if words.dtype != torch().int32:
        raise ValueError(f"{name}: must be int32, not {words.dtype}")
    return words.flatten().view(torch().uint8).view(*words.shape[:-1], 4 * words.shape[-1])


def _nibbles(name: str, words: Tensor, is_awq: bool = False) -> Tensor:
    """A byte for each code along the last dimension."""
    pairs = _bytes(name, words)
    codes = torch().stack([pairs & 15, pairs >> 4], -1).view(*words.shape, 8)
    return (codes[..., list(_AWQ_PLACES)] if is_awq else codes).flatten(-2)


def by_rows(
    layout: str, codes: Tensor, scales: Tensor, zero_points: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Codes as uint8 [.., N, K/2], and scales and uint8 zero points as [.., N, groups]."""
    if layout not in _LAYOUTS:
        raise ValueError(f"layout: must be one of {', '.join(_LAYOUTS)}, not {layout!r}")
    for name, tensor in ("codes", codes), ("scales", scales), ("zero_points", zero_points):
        if tensor is not None or name != "zero_points" or layout == "awq":
            sides(name, tensor)
    if layout == "compressed-tensors":
        codes = _bytes("codes", codes)
        zero_points = None if zero_points is None else zero_points.mT
    elif layout == "awq":
        if codes.shape[-2] % 2:
            raise ValueError(f"codes: must have an even number of rows, not {codes.shape[-2]}")
        single = _nibbles("codes", codes, is_awq=True)
        codes, scales = (single[..., ::2, :] | single[..., 1::2, :] << 4).mT, scales.mT
    else:
        codes, scales = _bytes("codes", codes.mT), scales.mT
    if zero_points is not None:
        zero_points = _nibbles("zero_points", zero_points, layout == "awq")
        # The last word may be part full.
        if 0 < zero_points.shape[-1] - codes.shape[-2] < 8:
            zero_points = zero_points[..., : codes.shape[-2]]
        zero_points = (zero_points + 1 & 15 if layout == "gptq" else zero_points).mT
    return codes, scales, zero_points
