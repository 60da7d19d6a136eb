"""GEMMs, and preparing their operands."""

from __future__ import annotations

from typing import TYPE_CHECKING

# Pickles of an `Mlp` may name its activation's class by this module.
from ._activations import Activation, ClampedSilu, LimitedSilu  # noqa: F401
from ._allocate import new_operand, padded, result_type
from ._calls import calls
from ._kernel import AppliedEpilogue
from ._torch import Operand, torch, values_of
from ._weights import Packed, Quantized, Weights

if TYPE_CHECKING:
    from torch import Tensor, dtype


def gemm(
    a: Operand,
    b: Weights,
    *,
    out: Operand | None = None,
    out_dtype: dtype | None = None,
    bias: Tensor | None = None,
    up: Weights | None = None,
    up_bias: Tensor | None = None,
    activation: Activation = "silu",
    epilogue: AppliedEpilogue | None = None,
    ends: Tensor | None = None,
    row_ids: Tensor | None = None,
    counts: Tensor | None = None,
    expected_rows: int | None = None,
    batch_invariant: bool = False,
    sms: int | None = None,
) -> Operand:
    """`a @ b.mT` on the current stream, for `a` of [M, K] and `b` of [N, K].

    Both are bfloat16, float16, or (FP8, scales) pairs; the scales' shape says whether
    they are per tensor, per row or per block. They are floats of 16 or 32 bits, e8m0, or int32
    with four e8m0 each. K is a multiple of 8, and rows are contiguous and
    start at multiples of 16 bytes (see `pack`). `b` may also come from `mxfp4` or `formats`.
    A dense `b` may be float32, with 16-bit `a` and a float32 result.

    Args:
        out: Where to write. Without it a result of `out_dtype` is allocated: by default the
            operands' type, or bfloat16 for FP8. An FP8 result is a pair, scaled per 1x128 block;
            a given pair may instead have one scale, which the values are divided by.
        bias: [N] or [groups, N] in float32 or 16 bits, added to each row.
        up: A second matrix like `b`, which makes the result `activation(a @ b.mT) * (a @ up.mT)`.
        activation: Without `up`, "relu2" applies to the result itself. The others need `up`.
        up_bias: Its bias, if `b` has one.
        epilogue: An `Epilogue` of your own that has been called with its arguments. It follows the
            bias and the activation.
        ends: For `b` of [groups, N, K]: int32 [groups], where each group's rows of `a` end.
        row_ids: Or int32 [M], each row's group or -1. It is fastest when groups start at
            multiples of 128 rows.
        counts: Or int32 [groups], the rows in use of `a` as [groups, M, K].
        expected_rows: A group's usual number of rows. It only guides the choice of tiles.
        batch_invariant: Gives a row the same bits whatever the other rows are, at some cost.
        sms: The most multiprocessors to use.

    Rows that belong to no group are not written.
    """
    if out is None:
        values = values_of("a", a)
        columns = (b.n,) if isinstance(b, (Packed, Quantized)) else values_of("b", b).shape[-2:-1]
        shape = values.shape[:-1] + columns
        out = new_operand(values, shape, out_dtype or result_type(values))
    elif out_dtype is not None and values_of("out", out).dtype != out_dtype:
        raise ValueError(f"out: must have out_dtype, {out_dtype}")
    if epilogue is not None and not isinstance(epilogue, AppliedEpilogue):
        raise TypeError("epilogue: must be an Epilogue that has been called, as in RELU2(residual)")
    ending, groups = (up, activation, bias, up_bias, epilogue), (ends, row_ids, counts)
    calls().gemm(a, b, out, ending, groups, expected_rows, (sms, batch_invariant))
    return out


def quantize(x: Tensor, *, out: Operand | None = None, sms: int | None = None) -> Operand:
    """`x` of [rows, K] as its device's FP8 and a float32 scale for each 1x128 block.

    If `out` has a single scale, that is read instead.
    """
    if out is None:
        shape = values_of("x", x).shape
        fp8 = torch().float8_e4m3fnuz if calls().takes_fnuz("x", x) else torch().float8_e4m3fn
        out = new_operand(x, shape, fp8)
    calls().quantize(x, out, sms)
    return out


def pack(source: Tensor, *, out: Tensor | None = None) -> Tensor:
    """A copy of `source` whose rows are contiguous and padded to multiples of 16 bytes.

    Only transposed weights, and FP8 ones whose K is not a multiple of 16, need it. Scales stay as
    they are. `pack(new, out=packed[e])` replaces one expert in place.
    """
    if out is None:
        out = padded(source, values_of("source", source).shape, source.dtype)
    calls().pack(source, out)
    return out


def to_fnuz(source: tuple[Tensor, Tensor], *, out: Operand | None = None) -> Operand:
    """A checkpoint's float8_e4m3fn pair as the packed float8_e4m3fnuz one that gfx942 takes.

    Every real value stays exactly as it was.
    """
    if out is None:
        values = values_of("source", source)
        if not isinstance(source, tuple) or len(source) != 2:
            raise TypeError("source: must be a (values, scales) pair")
        scales = torch().empty_like(values_of("scales of source", source[1]))
        out = padded(values, values.shape, torch().float8_e4m3fnuz), scales
    calls().to_fnuz(source, out)
    return out
