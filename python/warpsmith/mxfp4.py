"""Weights of four bits, in the OCP's MXFP4 format.

A checkpoint holds a matrix [.., N, K] as uint8 codes [.., N, K/2], the even term in the low bits,
and uint8 scales [.., N, ceil(K/32)]. Codes may also come as gpt-oss's blocks, [.., N, K/32, 16].
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, overload

from . import _native
from ._torch import torch, values_of
from ._weights import MX_BLOCK, Packed, Quantized, folded, sides, unpacked

if TYPE_CHECKING:
    from torch import Tensor, dtype

__all__ = ["Packed", "dequantize", "pack", "quantize", "unpack"]

_FORMAT = "mxfp4", "bf16"


def _flat(codes: Tensor, scales: Tensor) -> Tensor:
    is_blocked = values_of("codes", codes).dim() == values_of("scales", scales).dim() + 1
    return codes.flatten(-2) if is_blocked and codes.dim() > 1 else codes


def quantize(x: Tensor, *, rule: Literal["round_up", "ocp"] = "round_up") -> tuple[Tensor, Tensor]:
    """The codes and scales of `x`, rounded with ties to even.

    A block's scale is the least power of two that clips nothing. With "ocp" it is the greatest one
    up to a quarter of the largest magnitude, as that specification says.
    """
    lead, n, k = sides("x", x)
    codes = x.new_empty((*lead, n, k // 2), dtype=torch().uint8)
    scales = codes.new_empty((*lead, n, -(-k // MX_BLOCK)))
    _native.mxfp4_quantize(x, rule, codes, scales)
    return codes, scales


def dequantize(codes: Tensor, scales: Tensor, *, out_dtype: dtype | None = None) -> Tensor:
    """Their values, in bfloat16 unless `out_dtype` says otherwise."""
    codes = _flat(codes, scales)
    lead, n, half = sides("codes", codes)
    out = codes.new_empty((*lead, n, 2 * half), dtype=out_dtype or torch().bfloat16)
    _native.mxfp4_dequantize(codes, scales, out)
    return out


@overload
def pack(codes: Tensor, scales: Tensor, *, out: Packed | None = None) -> Packed: ...
@overload
def pack(codes: Tensor, scales: Tensor, *, out: Quantized) -> Quantized: ...
def pack(
    codes: Tensor, scales: Tensor, *, out: Packed | Quantized | None = None
) -> Packed | Quantized:
    """The weights that `gemm` and `moe.Mlp` take. Any strides will do.

    `pack(codes, scales, out=packed.expert(e))` replaces one expert in place, also of what `for_fp8`
    has given.
    """
    codes = _flat(codes, scales)
    lead, n, half = sides("codes", codes)
    if isinstance(out, Quantized):
        return folded(codes, scales, out)
    if out is None:
        shape = _native.packed_shape(_FORMAT, n, 2 * half)
        out = Packed(codes.new_empty((*lead, *shape), dtype=torch().uint8), n, 2 * half)
    elif not isinstance(out, Packed) or (out.n, out.k) != (n, 2 * half):
        raise ValueError(f"out: must be packed weights of {n} by {2 * half}")
    _native.pack_codes(_FORMAT, codes, scales, None, None, out.data)
    return out


def unpack(packed: Packed, *, out: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
    """The codes and scales that `pack` was given. A block of scale 255 gets codes of zero."""
    if not isinstance(packed, Packed):
        raise TypeError(f"packed: must come from pack, not be a {type(packed).__name__}")
    return unpacked(packed, out)
