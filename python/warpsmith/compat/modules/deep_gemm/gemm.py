"""DeepGEMM's products. Each writes `d`, and `compiled_dims` has no effect."""

from typing import Any

import torch
import warpsmith
from torch import Tensor
from warpsmith._torch import Operand
from warpsmith.compat._missing import refuse

Pair = tuple[Tensor, Tensor]
Recipe = tuple[int, ...] | None

_sms = 0


def set_num_sms(new_num_sms: int) -> None:
    """Zero stands for all."""
    global _sms
    if new_num_sms < 0:
        raise ValueError(f"new_num_sms: must not be negative, not {new_num_sms}")
    _sms = new_num_sms


def get_num_sms() -> int:
    return (
        _sms or torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count
    )


def _scaled(a: Pair, b: Pair, *recipes: Recipe) -> tuple[Pair, Pair]:
    for recipe, usual in zip(recipes, [(1, 128, 128), (1, 128), (128, 128)], strict=True):
        if recipe is not None and tuple(recipe) != usual:
            refuse(f"the recipe {recipe}")
    if b[0].dtype in (torch.int8, torch.uint8):
        refuse("b in FP4")
    if torch.int32 in (a[1].dtype, b[1].dtype):
        refuse("a scale tensor of packed UE8M0")
    return (a[0], a[1]), (b[0], b[1])


def _multiply(a: Operand, b: Operand, d: Tensor, c: Tensor | None = None, **groups: Any) -> None:
    if c is None:
        warpsmith.gemm(a, b, out=d, sms=_sms or None, **groups)
    else:
        torch.add(warpsmith.gemm(a, b, out_dtype=torch.float32, sms=_sms or None), c, out=d)


def bf16_gemm_nt(
    a: Tensor, b: Tensor, d: Tensor, c: Tensor | None = None, compiled_dims: str = "nk"
) -> None:
    _multiply(a, b, d, c)


def fp8_gemm_nt(
    a: Pair,
    b: Pair,
    d: Tensor,
    c: Tensor | None = None,
    recipe: Recipe = None,
    recipe_a: Recipe = None,
    recipe_b: Recipe = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    _multiply(*_scaled(a, b, recipe, recipe_a, recipe_b), d, c)


def m_grouped_bf16_gemm_nt_contiguous(
    a: Operand,
    b: Operand,
    d: Tensor,
    grouped_layout: Tensor,
    compiled_dims: str = "nk",
    use_psum_layout: bool = False,
    ensure_zero_padding: bool = True,
    expected_m_for_psum_layout: int | None = None,
) -> None:
    if use_psum_layout:
        refuse("use_psum_layout")
    _multiply(a, b, d, row_ids=grouped_layout)


def m_grouped_fp8_gemm_nt_contiguous(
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
) -> None:
    operands = _scaled(a, b, recipe, recipe_a, recipe_b)
    m_grouped_bf16_gemm_nt_contiguous(*operands, d, grouped_layout, use_psum_layout=use_psum_layout)


def m_grouped_bf16_gemm_nt_masked(
    a: Tensor, b: Tensor, d: Tensor, masked_m: Tensor, expected_m: int, compiled_dims: str = "nk"
) -> None:
    _multiply(a, b, d, counts=masked_m, expected_rows=expected_m)


def m_grouped_fp8_gemm_nt_masked(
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
) -> None:
    _multiply(
        *_scaled(a, b, recipe, recipe_a, recipe_b), d, counts=masked_m, expected_rows=expected_m
    )
