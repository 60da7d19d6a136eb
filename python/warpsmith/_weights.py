"""Weights that are more than a tensor and its scales. Each names its format to the native code."""

from __future__ import annotations

import warnings
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from . import _native
from ._calls import is_compiling
from ._torch import Operand, torch, values_of

if TYPE_CHECKING:
    from torch import Tensor

FP8 = "e4m3fn"
MX_BLOCK = 32


class Quantized(NamedTuple):
    """Matrices of `n` by `k`, in an order that suits their device and is not for storing.

    Attributes:
        activations: What they are multiplied by: "bf16", "fp16" or "e4m3fn".
        scales: float32 for each row, in the formats that do not keep all scales in `data`.
    """

    data: Tensor
    n: int
    k: int
    format: str
    activations: str
    scales: Tensor | None = None

    def expert(self, index: int) -> Quantized:
        """One of the matrices, in the same memory."""
        scales = None if self.scales is None else self.scales[index]
        return self._replace(data=self.data[index], scales=scales)


class Packed(NamedTuple):
    """MXFP4 matrices of `n` by `k`, in an order that suits their device and is not for storing."""

    data: Tensor
    n: int
    k: int
    takes_fp8: bool = False

    @property
    def format(self) -> str:
        return "mxfp4"

    def expert(self, index: int) -> Packed:
        """One of the matrices, in the same memory."""
        return self._replace(data=self.data[index])

    def for_fp8(self) -> Packed | Quantized:
        """For FP8 activations: the same memory on Blackwell and gfx950, a copy on Hopper.

        The copy is exact unless a block's scale is under 2^-11 of its row's largest, and then a
        warning says how many rows were rounded. Other GPUs cannot multiply the result.
        """
        if is_compiling() or not _is_on_hopper(self.data):
            return self._replace(takes_fp8=True)
        codes, scales = unpacked(self)
        return folded(codes, scales, None)


class Interleaved(NamedTuple):
    """One half of a block-FP8 matrix whose rows change between gate and up every eight."""

    both: tuple[Tensor, Tensor]
    is_up: bool
    format: str = "interleaved"


Weights: TypeAlias = "Operand | Packed | Quantized"


def _is_on_hopper(tensor: Tensor) -> bool:
    try:
        return _native.target_of("data", tensor) == "sm_90a"
    except ValueError:
        # No GPU holds it.
        return False


def sides(name: str, tensor: Tensor) -> tuple[list[int], int, int]:
    """The leading dimensions, the rows and the columns."""
    if values_of(name, tensor).dim() < 2:
        raise ValueError(f"{name}: must be a matrix, not of the shape {list(tensor.shape)}")
    *lead, rows, columns = tensor.shape
    return lead, rows, columns


def unpacked(packed: Packed, out: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
    rows = (*packed.data.shape[:-2], packed.n)
    shapes = (*rows, packed.k // 2), (*rows, -(-packed.k // MX_BLOCK))
    if out is None:
        out = packed.data.new_empty(shapes[0]), packed.data.new_empty(shapes[1])
    elif values_of("out", out).shape != shapes[0]:
        raise ValueError(f"out: must have codes of the shape {list(shapes[0])}")
    _native.mxfp4_unpack(packed.data, *out)
    return out


def room_for(
    codes: Tensor, k: int, format: str, activations: str, has_scales: bool, out: Quantized | None
) -> Quantized:
    """`out` once it is seen to suit the matrices of `codes`, or else new memory."""
    lead, n, _ = sides("codes", codes)
    if out is None:
        shape = _native.packed_shape((format, activations), n, k)
        data = codes.new_empty((*lead, *shape), dtype=torch().uint8)
        scales = codes.new_empty((*lead, n), dtype=torch().float32) if has_scales else None
        return Quantized(data, n, k, format, activations, scales)
    if not isinstance(out, Quantized) or out[1:5] != (n, k, format, activations):
        raise ValueError(f"out: must be {format} weights of {n} by {k} for {activations}")
    return out


def folded(codes: Tensor, scales: Tensor, out: Quantized | None) -> Quantized:
    """MXFP4 for Hopper's FP8 instructions, with the block scales in the codes' exponents."""
    out = room_for(codes, 2 * codes.shape[-1], "mxfp4_fp8", FP8, True, out)
    rounded = codes.new_zeros(1, dtype=torch().int32)
    _native.pack_codes((out.format, FP8), codes, scales, None, (out.scales, rounded), out.data)
    if not rounded.is_meta and (rows := int(rounded)):
        warnings.warn(
            f"{rows} rows have blocks under 2^-11 of their largest, "
            "whose weights are rounded for FP8 activations",
            stacklevel=3,
        )
    return out
