"""Weights of four bits, in the OCP's MXFP4 format.

A checkpoint holds a matrix [.., N, K] as uint8 codes [.., N, K/2], the even term in the low bits,
and uint8 scales [.., N, ceil(K/32)]. Codes may also come as gpt-oss's blocks, [.., N, K/32, 16].
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from . import _native
from ._torch import Packed, torch, values_of

if TYPE_CHECKING:
    from torch import Tensor, dtype

__all__ = ["Packed", "dequantize", "pack", "quantize", "unpack"]

_BLOCK = 32


def _matrix(name: str, tensor: Tensor) -> tuple[list[int], int, int]:
    if values_of(name, tensor).dim() < 2:
        raise ValueError(f"{name}: must be a matrix, not of the shape {list(tensor.shape)}")
    *lead, rows, columns = tensor.shape
    return lead, rows, columns


def _flat(codes: Tensor, scales: Tensor) -> Tensor:
    is_blocked = values_of("codes", codes).dim() == values_of("scales", scales).dim() + 1
    return codes.flatten(-2) if is_blocked and codes.dim() > 1 else codes


def quantize(x: Tensor, *, rule: Literal["round_up", "ocp"] = "round_up") -> tuple[Tensor, Tensor]:
    """The codes and scales of `x`, rounded with ties to even.

    A block's scale is the least power of two that clips nothing. With "ocp" it is the greatest one
    up to a quarter of the largest magnitude, as that specification says.
    """
    lead, n, k = _matrix("x", x)
    codes = x.new_empty((*lead, n, k // 2), dtype=torch().uint8)
    scales = codes.new_empty((*lead, n, -(-k // _BLOCK)))
    _native.mxfp4_quantize(x, rule, codes, scales)
    return codes, scales


def dequantize(codes: Tensor, scales: Tensor, *, out_dtype: dtype | None = None) -> Tensor:
    """Their values, in bfloat16 unless `out_dtype` says otherwise."""
    codes = _flat(codes, scales)
    lead, n, half = _matrix("codes", codes)
    out = codes.new_empty((*lead, n, 2 * half), dtype=out_dtype or torch().bfloat16)
    _native.mxfp4_dequantize(codes, scales, out)
    return out


def pack(codes: Tensor, scales: Tensor, *, out: Packed | None = None) -> Packed:
    """The weights that `gemm` and `moe.Mlp` take. Any strides will do.

    `pack(codes, scales, out=packed.expert(e))` replaces one expert in place.
    """
    codes = _flat(codes, scales)
    lead, n, half = _matrix("codes", codes)
    if out is None:
        out = Packed(
            codes.new_empty((*lead, *_native.packed_shape("mxfp4", n, 2 * half))), n, 2 * half
        )
    elif not isinstance(out, Packed) or (out.n, out.k) != (n, 2 * half):
        raise ValueError(f"out: must be packed weights of {n} by {2 * half}")
    _native.pack_codes("mxfp4", codes, scales, out.data)
    return out


def unpack(packed: Packed, *, out: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
    """The codes and scales that `pack` was given. A block of scale 255 gets codes of zero."""
    if not isinstance(packed, Packed):
        raise TypeError(f"packed: must come from pack, not be a {type(packed).__name__}")
    rows = (*packed.data.shape[:-2], packed.n)
    shapes = (*rows, packed.k // 2), (*rows, -(-packed.k // _BLOCK))
    if out is None:
        out = packed.data.new_empty(shapes[0]), packed.data.new_empty(shapes[1])
    elif values_of("out", out).shape != shapes[0]:
        raise ValueError(f"out: must have codes of the shape {list(shapes[0])}")
    _native.unpack_codes(packed.format, packed.data, *out)
    return out
