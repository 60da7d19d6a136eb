"""Results and workspaces, from PyTorch's allocator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from ._torch import SCALE_BLOCK, Operand, torch, values_of

if TYPE_CHECKING:
    from torch import Tensor, dtype

_ROW_ALIGNMENT = 16


def is_fp8(element: dtype) -> bool:
    return element in (torch().float8_e4m3fn, torch().float8_e4m3fnuz)


def result_type(values: Tensor) -> dtype:
    """What a GEMM of `values` gives unless told otherwise."""
    return torch().bfloat16 if is_fp8(values.dtype) else values.dtype


def padded(like: Tensor, shape: Sequence[int], element: dtype) -> Tensor:
    """An uninitialised tensor whose rows start at multiples of 16 bytes."""
    *lead, columns = shape or (1,)
    padding = -columns % (_ROW_ALIGNMENT // element.itemsize)
    whole = like.new_empty((*lead, columns + padding), dtype=element)
    return whole[..., :columns] if padding else whole


def new_operand(like: Tensor, shape: Sequence[int], element: dtype) -> Operand:
    """An uninitialised result. FP8 gets padded rows and column-major block scales."""
    if not is_fp8(element) or len(shape) < 2:
        return like.new_empty(shape, dtype=element)
    *lead, rows, columns = shape
    scales = padded(like, (*lead, -(-columns // SCALE_BLOCK), rows), torch().float32)
    return padded(like, shape, element), scales.mT


def new_workspace(x: Operand, bytes_for: Callable[[int], int]) -> Tensor:
    values = values_of("x", x)
    tokens = values.shape[-2] if values.dim() > 1 else 0
    return values.new_empty(bytes_for(tokens), dtype=torch().uint8)
