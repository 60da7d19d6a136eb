"""DeepGEMM's products. Each writes `d`, and `compiled_dims` has no effect."""

from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import warpsmith
from torch import Tensor
from warpsmith._preload import preloading
from warpsmith._torch import Operand
from warpsmith.compat._overlap import raise_signals
from warpsmith.compat._upstream import DEEP_GEMM, refuse, refuse_given

from .settings import current, get_compile_mode
from .utils.layout import get_mk_alignment_for_contiguous_layout
from .utils.math import ceil_div

Pair = tuple[Tensor, Tensor]
Recipe = tuple[int, ...] | None
Product = Callable[..., Any]

_ZERO_PADDING = warpsmith.Kernel(Path(__file__).with_name("zero_padding.cu"))
_ROWS_OF_A_BLOCK = 4


def _scaled(a: Pair, b: Pair, *recipes: Recipe) -> tuple[Pair, Pair]:
    """The scales' shapes say what each covers, so a recipe is only checked."""
    offered: list[list[Recipe]] = [[(1, 128, 128), (1, 1, 128)], [(1, 128)], [(128, 128), (1, 128)]]
    for recipe, choices in zip(recipes, offered, strict=True):
        if recipe is not None and tuple(recipe) not in choices:
            refuse(f"the recipe {recipe}")
    if not (a[0].is_floating_point() and b[0].is_floating_point()):
        refuse("an operand in FP4")
    return (a[0], a[1]), (b[0], b[1])


def _k_major(operand: Operand) -> Operand:
    if isinstance(operand, tuple):
        return _k_major(operand[0]), operand[1]
    return operand if operand.stride(-1) == 1 else warpsmith.pack(operand)


def _multiply(
    a: Operand,
    b: Operand,
    d: Tensor,
    c: Tensor | None = None,
    alpha: float | None = None,
    **groups: Any,
) -> None:
    is_plain, sms = c is None and alpha is None, current["set_num_sms"] or None
    out = d if is_plain else d.new_empty(d.shape, dtype=torch.float32)
    with preloading(d.device) if get_compile_mode() else nullcontext():
        warpsmith.gemm(_k_major(a), _k_major(b), out=out, sms=sms, **groups)
    if is_plain or get_compile_mode():
        return
    factor = 1 if alpha is None else alpha
    torch.mul(out, factor, out=d) if c is None else torch.add(c, out, alpha=factor, out=d)


def _row_ids_of(ends: Tensor, rows: int) -> Tensor:
    """In the psum layout a group starts where the one before it ends, rounded up."""
    row = torch.arange(rows, dtype=ends.dtype, device=ends.device)
    group = torch.searchsorted(ends, row, right=True, out_int32=True)
    starts = torch.nn.functional.pad(
        ends + -ends % get_mk_alignment_for_contiguous_layout(), (1, 0)
    )
    return group.masked_fill((row < starts[group]) | (group == len(ends)), -1)


def _contiguous(
    a: Operand, b: Operand, d: Tensor, layout: Tensor, is_psum: bool, zeroes_padding: bool
) -> None:
    row_ids = _row_ids_of(layout, len(d)) if is_psum else layout
    _multiply(a, b, d, row_ids=row_ids)
    if zeroes_padding and not get_compile_mode():
        blocks = ceil_div(len(d), _ROWS_OF_A_BLOCK)
        _ZERO_PADDING[blocks](row_ids, d, *d.shape, get_mk_alignment_for_contiguous_layout())


@DEEP_GEMM.or_else
def bf16_gemm_nt(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    c: Tensor | None = None,
    compiled_dims: str = "nk",
    alpha: float | None = None,
    **later: object,
) -> None:
    refuse_given(**later)
    _multiply(a, b, d, c, alpha)


@DEEP_GEMM.or_else
def fp8_fp4_gemm_nt(
    a: Pair,
    b: Pair,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    alpha: float | None = None,
    **later: object,
) -> None:
    refuse_given(**later)
    _multiply(*_scaled(a, b, recipe, recipe_a, recipe_b), d, c, alpha)


@DEEP_GEMM.or_else
def m_grouped_bf16_gemm_nt_contiguous(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    grouped_layout: Tensor,
    compiled_dims: str = "nk",
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
    **later: object,
) -> None:
    refuse_given(**later)
    _contiguous(a, b, d, grouped_layout, use_psum_layout, ensure_zero_padding)


@DEEP_GEMM.or_else
def m_grouped_fp8_fp4_gemm_nt_contiguous(
    a: Pair,
    b: Pair,
    d: Tensor,
    grouped_layout: Tensor,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
    **later: object,
) -> None:
    refuse_given(**later)
    operands = _scaled(a, b, recipe, recipe_a, recipe_b)
    _contiguous(*operands, d, grouped_layout, use_psum_layout, ensure_zero_padding)


@DEEP_GEMM.or_else
def m_grouped_bf16_gemm_nt_masked(
    a: Tensor,
    b: Tensor,
    d: Tensor,
    masked_m: Tensor,
    expected_m: int,
    compiled_dims: str = "nk",
    **later: object,
) -> None:
    refuse_given(**later)
    _multiply(a, b, d, counts=masked_m, expected_rows=expected_m)


@DEEP_GEMM.or_else
def m_grouped_fp8_fp4_gemm_nt_masked(
    a: Pair,
    b: Pair,
    d: Tensor,
    masked_m: Tensor,
    expected_m: int,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
    *,
    enable_overlap: bool = False,
    max_block_n: int = 256,
    signal: Tensor | None = None,
    **later: object,
) -> tuple[int, int] | None:
    refuse_given(**later)
    if enable_overlap and signal is None:
        raise ValueError("enable_overlap: needs a signal")
    operands = _scaled(a, b, recipe, recipe_a, recipe_b)
    _multiply(*operands, d, counts=masked_m, expected_rows=expected_m)
    return raise_signals(signal) if enable_overlap else None


def _in_layout(product: Product, layout: str) -> Product:
    """The `nt` product for operands in another `layout`, such as "nn"."""

    def turned(operand: Operand, is_turned: bool) -> Operand:
        if not is_turned:
            return operand
        return operand.mT if isinstance(operand, Tensor) else (operand[0].mT, operand[1].mT)

    def call(a: Operand, b: Operand, *arguments: Any, **named: Any) -> Any:
        return product(
            turned(a, layout[0] == "t"), turned(b, layout[1] == "n"), *arguments, **named
        )

    return call


bf16_gemm_nn, bf16_gemm_tn, bf16_gemm_tt = (
    _in_layout(bf16_gemm_nt, layout) for layout in ("nn", "tn", "tt")
)
fp8_fp4_gemm_nn, fp8_fp4_gemm_tn, fp8_fp4_gemm_tt = (
    _in_layout(fp8_fp4_gemm_nt, layout) for layout in ("nn", "tn", "tt")
)
m_grouped_bf16_gemm_nn_contiguous = _in_layout(m_grouped_bf16_gemm_nt_contiguous, "nn")
m_grouped_fp8_fp4_gemm_nn_contiguous = _in_layout(m_grouped_fp8_fp4_gemm_nt_contiguous, "nn")

fp8_gemm_nt, fp8_gemm_nn = fp8_fp4_gemm_nt, fp8_fp4_gemm_nn
fp8_gemm_tn, fp8_gemm_tt = fp8_fp4_gemm_tn, fp8_fp4_gemm_tt
m_grouped_fp8_gemm_nt_contiguous = m_grouped_fp8_fp4_gemm_nt_contiguous
m_grouped_fp8_gemm_nn_contiguous = m_grouped_fp8_fp4_gemm_nn_contiguous
m_grouped_fp8_gemm_nt_masked = fp8_m_grouped_gemm_nt_masked = m_grouped_fp8_fp4_gemm_nt_masked
bf16_m_grouped_gemm_nt_masked = m_grouped_bf16_gemm_nt_masked

__all__ = [name for name in dir() if "_gemm_" in name]
