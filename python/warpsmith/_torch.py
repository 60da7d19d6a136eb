"""Operands. PyTorch is imported only once a tensor has been passed."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import TYPE_CHECKING, TypeAlias, TypeVar

if TYPE_CHECKING:
    from torch import Tensor

    from ._weights import Weights

Operand: TypeAlias = "Tensor | tuple[Tensor, Tensor]"
"""A tensor, or FP8 values with their float32 scales."""

# A call returns its `out`, which is a pair only if the caller made it one.
Out = TypeVar("Out", bound="Operand")

SCALE_BLOCK = 128


def __getattr__(name: str) -> object:
    """Pickles name `Packed` by this module."""
    if name != "Packed":
        raise AttributeError(name)
    from ._weights import Packed

    return Packed


def torch() -> ModuleType:
    """The module, which whoever made a tensor has imported already."""
    return sys.modules["torch"]


def values_of(name: str, operand: Weights) -> Tensor:
    values = operand[0] if isinstance(operand, tuple) and operand else operand
    if "torch" not in sys.modules or not isinstance(values, torch().Tensor):
        kind = type(values).__name__
        if hasattr(values, "__dlpack__"):
            kind += ", unless the call is given its out and any workspace"
        raise TypeError(f"{name}: must be a torch tensor, not {kind}")
    return values


def pair(operand: Operand) -> tuple[Tensor, Tensor | None]:
    return operand if isinstance(operand, tuple) else (operand, None)


def joined(values: Tensor, scales: Tensor | None) -> Operand:
    return values if scales is None else (values, scales)


def require_counts(least: int, **counts: object) -> None:
    for name, count in counts.items():
        if not isinstance(count, int) or not least <= count < 2**32:
            raise ValueError(f"{name}: must be a whole number from {least} up, not {count!r}")
