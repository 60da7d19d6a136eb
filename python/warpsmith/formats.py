"""Packs int4, NVFP4, MXFP8 and weight-only FP8 matrices for `gemm` and `moe.Mlp`.

Each function takes one matrix as its checkpoint stores it, or several along a first dimension, with
any strides. `dtype` is that of the activations, bfloat16 or float16. `out=weights.expert(e)`
replaces one expert in place. MXFP4 has a module of its own.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from . import _int4, _native
from ._torch import torch, values_of
from ._weights import FP8, Quantized, room_for, sides

if TYPE_CHECKING:
    from torch import Tensor, dtype

__all__ = ["Quantized", "pack_fp8", "pack_int4", "pack_mxfp8", "pack_nvfp4"]


def _half(given: dtype | None) -> str:
    if given not in (None, torch().bfloat16, torch().float16):
        raise ValueError(f"dtype: must be torch.bfloat16 or torch.float16, not {given}")
    return "fp16" if given == torch().float16 else "bf16"


def _pack(out: Quantized, codes: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Quantized:
    _native.pack_codes((out.format, out.activations), codes, scales, zeros, None, out.data)
    return out


def pack_int4(
    codes: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    group_size: int,
    layout: Literal["compressed-tensors", "awq", "gptq", "gptq_v2"] = "compressed-tensors",
    dtype: dtype | None = None,
    for_fp8: bool = False,
    out: Quantized | None = None,
) -> Quantized:
    """A weight is its code less its group's zero point, which is 8 without any, times the scale.

    Args:
        codes: int32 `weight_packed`, or `qweight`.
        scales: `weight_scale`, or `scales`.
        zero_points: int32 `weight_zero_point`, or `qzeros`. A symmetric GPTQ model needs none.
        group_size: 32, 64 or 128. It must divide K.
        layout: "gptq" stores zero points less 1, and "gptq_v2" does not. Neither may have
            activation order.
        dtype: By default float16 if the scales are, and otherwise bfloat16.
        for_fp8: Packs for FP8 activations instead, which only Hopper takes. No weight is rounded.
    """
    if group_size not in (32, 64, 128):
        raise ValueError(f"group_size: must be 32, 64 or 128, not {group_size!r}")
    codes, scales, zero_points = _int4.by_rows(layout, codes, scales, zero_points)
    k = 2 * codes.shape[-1]
    if k % group_size:
        raise ValueError(f"group_size: {group_size} does not divide the {k} columns")
    half = _half(dtype or (scales.dtype if scales.dtype == torch().float16 else None))
    format = f"int4_g{group_size}{'_fp8' if for_fp8 else '' if zero_points is None else '_zp'}"
    out = room_for(codes, k, format, FP8 if for_fp8 else half, False, out)
    return _pack(out, codes, scales, zero_points)


def pack_nvfp4(
    codes: Tensor,
    scales: Tensor,
    global_scale: Tensor,
    *,
    dtype: dtype | None = None,
    for_fp4: bool = False,
    out: Quantized | None = None,
) -> Quantized:
    """A weight is its e2m1 code times its block's scale times its matrix's.

    Args:
        codes: uint8 [.., N, K/2], with the even column in the low bits.
        scales: float8_e4m3fn [.., N, K/16], by rows and not swizzled.
        global_scale: One for each matrix: ModelOpt's `weight_scale_2`, or the reciprocal of
            compressed-tensors' `weight_global_scale`.
        for_fp4: Packs for an MLP or a layer that rounds its activations to NVFP4, which only
            sm_100a and sm_103 multiply.
    """
    lead, _, half = sides("codes", codes)
    if values_of("global_scale", global_scale).numel() != (lead[0] if lead else 1):
        shape = list(global_scale.shape)
        raise ValueError(
            f"global_scale: must have one value for each matrix, not the shape {shape}"
        )
    format = "nvfp4_fp4" if for_fp4 else "nvfp4"
    out = _pack(room_for(codes, 2 * half, format, _half(dtype), True, out), codes, scales)
    rows = values_of("scales of out", out.scales)
    rows.copy_(global_scale.detach().reshape(*lead, *[1] * (rows.dim() - len(lead))))
    return out


def pack_mxfp8(
    values: Tensor,
    scales: Tensor,
    *,
    dtype: dtype | None = None,
    for_fp8: bool = False,
    out: Quantized | None = None,
) -> Quantized:
    """float8_e4m3fn [.., N, K], with uint8 or e8m0 `scales` of [.., N, K/32].

    With `for_fp8` it packs for FP8 activations instead, which only sm_100a and sm_103 take.
    """
    format, activations = ("mxfp8_fp8", FP8) if for_fp8 else ("mxfp8", _half(dtype))
    k = sides("values", values)[2]
    return _pack(room_for(values, k, format, activations, False, out), values, scales)


def pack_fp8(
    values: Tensor, scales: Tensor, *, dtype: dtype | None = None, out: Quantized | None = None
) -> Quantized:
    """float8_e4m3fn [.., N, K] for 16-bit activations. FP8 activations need no packing.

    The shape of `scales` says whether there is one for each matrix, row or 128x128 block.
    """
    (lead, n, k), given = sides("values", values), list(values_of("scales", scales).shape)
    format = "w8a16"
    if given in ([], [1], lead, [*lead, 1]):
        scales = scales.reshape(-1, 1, 1).expand(*lead, 1, 1) if lead else scales.reshape(1, 1)
    elif given == [*lead, n]:
        scales = scales.unsqueeze(-1)
    elif given[-2:] not in ([1, 1], [n, 1]):
        format = "w8a16_block"
    return _pack(room_for(values, k, format, _half(dtype), False, out), values, scales)
